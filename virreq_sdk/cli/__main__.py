from virreq_sdk.cli import main

main()
