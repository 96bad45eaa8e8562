"""A request's HTTP side: keys, parsing, counting and relaying. A gate has one worker, or many."""
