"""Records for fine-tuning: conversations, completions, pairs and tagged words, and their ids and labels.

A conversation goes this way:

    exchanges     takes it from a block's fields, and gives the steps its text
    messages      reads it from a record's values, as a `conversation`
    fitting       puts it into the form that the chat template reads
    template      renders it, in a `sandbox` whose `meter` limits the work
    losses        refuses it if the template left out a part
    turns         finds the stretches of the text that are trained, with the help of `layout`
    encoder       makes a mask of the stretches, once a `vocabulary` has tokenized the text and found their tokens

`renderer` takes it from fitting to turns. A pair is one conversation that holds both its sides, until `sides` renders
each after the prompt. With no tokenizer, `cleaned` writes the messages themselves.
"""
