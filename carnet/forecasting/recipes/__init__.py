"""How members are sized and trained: the default recipe, and the paper's."""
