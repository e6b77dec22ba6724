from nightscore.cli import main

main()
