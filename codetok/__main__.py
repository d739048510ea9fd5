from codetok.cli import main

main()
