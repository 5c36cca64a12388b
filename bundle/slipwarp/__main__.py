from slipwarp.cli import main

main()
