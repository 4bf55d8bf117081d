"""`make bench`: rnnlm beside its peers, in one run."""
