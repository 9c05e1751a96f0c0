from slidefree.cli import main

main()
