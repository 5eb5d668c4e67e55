from ci_matrix.cli.main import main

main()
