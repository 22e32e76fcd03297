"""A whole cluster in one process: real launchers, and models of all that is around them.

    clock       virtual time, and processes that can be frozen or killed
    backend     the rendezvous back end, and each node's client of it
    machine     a node: the agent, its template, its writers and its connections
    worker      a keeper, and a rank that trains with a State
    invariants  what must hold, checked as things happen
    cluster     all of these together, and the faults that they can be given
    histories   a random cluster and random faults for each seed
    scripted    one launcher whose ranks say only what a test tells them to

`python -m simulator SEED`, in `tests`, prints one history.
"""
