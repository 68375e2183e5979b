"""Tokenizers. A name that a user gives becomes an encoder in four steps:

    location      finds the files, on disk or on the Hub, and tells their family
    loader        reads them with the model's configuration (`model_config`), and makes a spec
    spec          is the small description that travels to workers, and lists the families
    encoder       loads the family's engine for a spec, and adds markers, truncation and padding

An engine turns text into bare ids. `engine` has the interface, and `hf_engine`, `spm_engine`, `tfds_engines` and `elmo`
have the families' own. `gpt2`, `spm` and `tfds` are classes for users, with the methods of the libraries they replace.
"""
