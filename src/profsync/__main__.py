from profsync.cli.main import main

main()
