"""A call can be abandoned at any moment, any number of times."""

import sys


def test_a_call_that_ends_while_it_is_abandoned_leaves_no_lock_held(jobs):
    script = """
    import ctypes
    from regroup.torch_compat import threads
    strike, begun, ending = ctypes.pythonapi.PyThreadState_SetAsyncExc, [], threading.Event()
    def strike_once_it_waits(*arguments):
        ending.set()
        while sys._current_frames()[begun[0]].f_code.co_name != "_run":
            time.sleep(0.005)
        return strike(*arguments)
    ctypes.pythonapi.PyThreadState_SetAsyncExc = strike_once_it_waits
    call = threads.Call(lambda: (begun.append(threading.get_ident()), ending.wait()))
    while not begun:
        time.sleep(0.005)
    call.abandon()
    while threads._running:
        time.sleep(0.005)
    call.abandon()
    assert call.wait() and call.abandoned and call.result is None
    """
    jobs.start(sys.executable, jobs.script(script)).ends(0)
