"""Which tokens each step computes, and which pages of the cache they use. Nothing here holds a tensor."""
