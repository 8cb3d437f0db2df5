from purejaxgdpo.cli import main

main()
