"""The most that the engine takes. Each is far above real use, and keeps a slip from filling the host's memory."""

MOST_SAMPLES = 2**20  # in one call
MOST_STREAMED_TOKENS = 2**25  # or characters, from an iterator of prompts, which may never end
LONGEST_CONTEXT = 2**20  # the page table has room for a whole context in every request slot
CHARACTERS_PER_POSITION = 32  # a longer text cannot fit the context, and is not tokenised to find that out
MOST_STOP_STRINGS = LONGEST_STOP_STRING = 1024

LARGEST_SIZE = 2**20  # in a config: the vocabulary, and any width. So also the longest list of ids.
WIDEST_MATRIX = 2**18 - 1  # apart from the vocabulary: kernels count offsets within a step in 32 bits
MOST_LAYERS = MOST_HEADS = 512
MOST_EXPERTS = 2**13  # in a layer: routes are int16
MOST_EXPERTS_IN_ALL = 2**17
