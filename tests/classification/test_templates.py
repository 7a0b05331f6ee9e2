"""Class templates, against an exhaustive search over alignments."""

import itertools

import torch
from torch.nn import functional as F
from torch.testing import assert_close

from cpc_audio.classification.head import ClassifierHead
from cpc_audio.classification.settings import HeadConfig
from cpc_audio.classification.templates import _WARP_PENALTY, Templates, score_alignments


def test_alignment_scores_match_exhaustive_search():
    scores = torch.randn(5, 1, 9, generator=torch.Generator().manual_seed(0))
    padded, expected = F.pad(scores[:, 0], (4, 4)), torch.full((9,), -torch.inf)
    for step, jumps in itertools.product(range(9), itertools.product(range(3), repeat=4)):
        offsets = torch.tensor([0, *jumps]).cumsum(0)
        total = padded[torch.arange(5), 4 + step + offsets - offsets[2]].sum()
        penalty = _WARP_PENALTY * sum(jump != 1 for jump in jumps)
        expected[step] = max(expected[step], total - penalty)
    assert_close(score_alignments(scores)[0], expected)


def test_head_output_depends_only_on_declared_context():
    torch.manual_seed(0)
    for is_detector in False, True:
        config = HeadConfig(head_width=4, template_states=11)
        head = ClassifierHead(config, 3, 2, 2, is_detector=is_detector).eval()
        head.templates.directions.data.normal_()
        steps = head.pad_steps(torch.randn(1, 200, 3))
        windows = steps[0].unfold(0, 2 * head.context_steps + 1, 1).mT
        assert_close(head.score_steps(windows)[:, 0], head.score_steps(steps)[0])


def test_initial_templates_separate_reversed_sequences_and_ignore_held_out_examples():
    generator = torch.Generator().manual_seed(0)
    pattern, labels = torch.randn(6, 32, generator=generator), torch.arange(20) % 2
    steps = torch.stack([pattern, pattern.flip(0)])[labels]
    steps = F.pad(steps, (0, 0, 3, 3)) + 0.5 * torch.randn(20, 12, 32, generator=generator)
    is_training = torch.arange(20) < 10
    arguments = torch.tensor([[3.0, 9]] * 20), F.one_hot(labels).bool(), is_training[:, None]
    templates, other = Templates(7, 1, 2, 32), Templates(7, 1, 2, 32)
    templates.initialise(steps, *arguments)
    other.initialise(steps * is_training[:, None, None], *arguments)
    assert torch.equal(templates(steps)[0].amax(1).argmax(1), labels)
    assert torch.equal(templates.directions, other.directions)
