from gguf_profile.cli import main

main()
