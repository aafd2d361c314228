from gpuctl.main import main

main()
