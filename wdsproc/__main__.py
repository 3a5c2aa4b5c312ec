from wdsproc.cli.main import main

main()
