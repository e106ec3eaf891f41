from rolleval.cli.entry import main

main()
