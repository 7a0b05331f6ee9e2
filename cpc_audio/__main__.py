from cpc_audio.cli import main

raise SystemExit(main())
