from kilnlm.cli.main import main

main()
