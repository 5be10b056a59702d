from causaltraj.cli import main

main()
