"""Where llama.cpp puts each tensor."""
