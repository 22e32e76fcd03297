"""Every timing constant, with its reason. A name that ends in _S is in seconds.

What users can set has its default in `spec`.
"""

# Leases, in node timeouts.
RENEW_EVERY = 0.2  # Three renewals can fail before the fence.
FENCE = 0.9  # Ranks are killed before their node's lease has run out.
FENCE_SLACK = 0.05  # For a keeper to answer then, before the launcher does it in its place.
FRESH = 0.3  # Ranks start on no older renewal: two more can fail before their fence.
BLIND = 0.5  # A node that could not look for so long may have been cut off along with the others.
RIVAL = 1.5  # A launcher with a taken --node-rank waits for its predecessor's lease to run out.
ETCD_CALL = 0.2  # Then another member is asked. No less than a second.
ETCD_WATCH = 0.5  # A watch that is silent for so long may be broken, and is begun again.
REFUSAL = 0.5  # For acting on a refused connection: an election fits, a wait for another drop not.
OUT_OF_REACH = 3.0  # A node gives up on the back end, or on a peer. By then it has been dropped.
LATE = 0.3  # Since the last renewal. Then launchers ask each other, well before the fence.
POLL_EVERY = 0.1  # A fence counts from three rounds back.
POLL_AGAIN = 0.2  # For those that have not answered: a connection may have broken.
AFTER_OUTAGE = 1.5  # A launcher that has etcd again still answers polls, for those that have not.
TAKE_OVER = 1.5  # A leader that is lost has a successor by then.

# Membership.
MIN_NODE_TIMEOUT_S = 2.0  # etcd grants no shorter lease.
CHECK_LEASES_S = 0.1  # By the leader and its deputy. It adds to the time in which a loss is seen.
CHECK_PER_NODE_S = 0.0005  # On top of that, so that a large job does not flood the back end.
WATCH_AGAIN_S = 0.002  # For a dying launcher's port to close. It doubles while connections end.
WATCH_SILENCE_S = 3.0  # So an idle connection is probed each second, and learns of a lost reset.
AFTER_WRONG_DROP_S = 3600.0  # A firewall that comes and goes costs one restart in this time.
JOIN_AGAIN_S = 0.5  # The back end of a job that has just ended takes a moment to go.
MAX_STOP_ANSWER_S = 15.0  # A stop waits no longer for the leader: a scheduler may leave only 30 s.
FAREWELL_S = 0.5  # For a connection to be made and carry a launcher's last words, before it exits.
RETIRE_S = 2.0  # To give up a lease, which would otherwise run out by itself.
CHECK_RETIRED_S = 0.025  # The last node to leave waits for the others, and holds up the exit.
FIRST_NOTICE_S = 10.0  # Nodes that start together have come by then.
ADMIT_EVERY_S = 1.0  # Half of the shortest node timeout, so few die while they wait.
ADMIT_PER_NODE_S = 0.01  # Every node reads each admission, so a large job makes fewer.
BATCH_S = 1.0  # For many nodes that go together. A third of the shortest wait for a stop's answer.
GROW_AFTER_S = 1.0  # Nodes that come together cost one restart.
BACKEND_AGAIN_S = 0.1  # Between tries of a call that has failed.
MAX_BACKEND_AGAIN_S = 1.0  # Thousands of launchers must not swamp an etcd that is coming back.
DENIED_AGAIN_S = 3.0  # Each try of a password costs etcd a bcrypt.
CHECK_ROOM_S = 2.0  # By the leader alone, so that a full etcd is known before a restart needs it.
DESERTED_S = 3.0  # After an outage of etcd, a live job has no leases until its nodes try again.
LOG_WATCH_S = 60.0  # A watch costs a connection. Should one break unseen, renewals read the log.
LOOK_UP_AGAIN_S = 1.0  # As TCP sends its first SYN again. A new pod's name may be late.
BACKEND_QUIET_S = 3.0  # A store that is not up yet, or etcd choosing a leader, is worth no word.
HOST_FIRST_S = 1.0  # The host of a TCPStore founds the job if it can, since it cannot be lost.
TCPSTORE_CONNECT_S = 30.0  # The port has been seen open, so this only bounds torch's handshake.
TCPSTORE_WAIT_S = 3600.0  # torch wants a timeout. The wait then begins again.
MAX_KEEPALIVE_GAP_S = 60  # Firewalls forget an idle connection after a few minutes.

# The restart policy.
PROGRESS_S = 10.0  # For a drill: an attempt that ran so long has got past its set-up.
SLOW_SET_UP_S = 10.0  # A set-up that takes so long may make many collectives, and always as many.
LONG_ATTEMPT_S = 600.0  # Failures so far apart are no crash loop, whatever came between them.
MAX_BACK_OFF_S = 30.0  # An outage that is over costs no more than this.

# Collecting diagnostics.
SILENCE_S = 0.25  # For a rank that holds the GIL.
LINGER_S = 1.0  # For slower ranks to meet the same error, when no restart waits on it.
SLOW_PROBE_S = 5.0  # For a probe at work, or a rank whose peers saw it die before its keeper did.
STACK_DUMP_S = 0.1  # For faulthandler to write the stacks of a rank that does not answer.
ERROR_FILE_S = 1.0  # A file server that does not answer holds up the verdict no longer,
ERROR_FILE_AGAIN_S = 10.0  # and only once, however many ranks die.

# Ending ranks.
TAKE_ABORT_S = 1.0  # Then SIGTERM: a rank that has not begun to unwind is in compiled code.
VICTIM_EXIT_S = 3.0  # For a victim's threads and atexit handlers, once its script has ended.
CLOSE_STORE_S = 0.25  # That frees whoever waits on it, but torch logs a stack. Most go sooner.
REMIND_AFTER_S = 3.0  # A longer silence would look like a hang of ours.
SWEEP_GRACE_S = 1.0  # Between SIGTERM and SIGKILL, for what a rank has left behind.
KILL_AGAIN_S = 0.02  # A process can fork between our list and our signal.
STRAYS_S = 2.0  # For the tree of a lost keeper to die. The event loop waits meanwhile.
GPU_RELEASE_S = 10.0  # For a dead rank's GPU memory. Less than its keeper has after a SIGKILL.
KEEPER_SLACK_S = 5.0  # On top of the keeper's own deadlines.
WARNING_DELAY_S = 0.2  # For a scheduler that signals every process to get to the keeper too.
SAME_SIGNAL_S = 0.5  # Under exec one signal comes by several ways, and would count as a second.
FIND_LAUNCHER_S = 1.0  # exec looks so often for a torchrun that it has missed, in all of /proc.
EXIT_S = 3.0  # For the template and standbys. A rank's unkillable process was waited for already.
EXIT_LATER_S = 0.3  # Unmapping torch would take the cores from the restart.
FLUSH_OUTPUT_S = 10.0  # For the console and the report at the end; a pipe may be full.

# regroup's own processes.
IMPORT_NOTICE_S = 60.0  # Importing torch takes seconds from a disk that works.
IMPORT_S = 600.0  # Thousands of nodes can keep a file server busy for minutes.
PING_EVERY_S = 10.0  # So that a stuck process is found before a restart needs it.
PING_S = 20.0  # For the answer. A machine that swaps can be slow for seconds.
PING_IN_TROUBLE_S = 3.0  # Less than SLOW_PROBE_S, so that the verdict knows of a stuck keeper.
SUSPENDED_S = 0.5  # A sleep that overran by this much was no time that anyone spent waiting.
KEEPER_WAKE_S = 0.25  # Under a fence, so that a suspension can be told from a sleep.
AGENT_WAKE_S = 1.0  # The same for the agent, which a busy machine can hold up for longer.
STOCK_AFTER_S = 0.3  # Forking standbys sooner would take the cores from the recovery.
RESTOCK_AFTER_DEATH_S = 10.0  # Whatever killed a standby may kill the next.
PREIMPORT_S = 600  # Then a standby dies: its import may be waiting for the rank that still runs.
IMPORTS_QUIET_S = 1.0  # While imports keep coming, the rank is still starting and needs the cores.
FIRST_STEP_S = 15.0  # A restarted Trainer has the cores until its first step, or for so long.
HUGE_PAGES_S = 0.5  # On a fragmented machine the kernel has to compact memory first.

# Hangs.
SAMPLE_S = 0.25  # Between a probe's samples of its rank, unless that costs over 0.25% of a core.
MAX_SAMPLE_GAP_S = 2.0  # However much a sample costs.
STALL_S = 0.7  # About three samples with nothing moving.
SURE_AFTER_S = 1.5  # Ranks answer at different moments; a circle counts once it has stood still.
BETWEEN_COLLECTIONS_S = 0.25  # Each costs every rank tens of milliseconds.
FAMILIAR_S = 10.0  # A stall at lines that have stalled before is probably a checkpoint.
GATHER_STALLS_S = 0.35  # Ranks that stall together are sampled within this, and make one fact.
HANG_NOTICE_S = 60.0  # Longer than most validation passes and checkpoints.
INIT_NOTICE_S = 15.0  # Ranks that start together build their group within seconds.
MIN_NOTICE_S = 3.0  # However short --hang-timeout is.
BEFORE_TORCH_S = 1.0  # Evidence is taken before torch's own timeout destroys it.
AFTER_TORCH_S = 0.3  # torch's timeout goes first: a healthy job is never killed sooner.
DEBUGGER_S = 2.0  # How often to look whether a debugger is still there.

# Inside a rank.
POLL_S = 0.005  # For what cannot be waited on, and is over in moments.
SLOW_POLL_S = 0.05  # The same, where a delay holds nothing up.
FLAG_POLL_S = 0.01  # A wait looks at the abort flag so often, and the probe at the main thread.
MAX_NAP_S = 0.002  # In `regroup.wait`, which is late by no more than this.
ABORT_CALL_S = 2.0  # For `regroup.abort` to tell the agent and cut the connections.
ABORT_GROUP_S = 10.0  # For a backend's own abort, which is then left behind on its thread.
ABANDONED_CALLS_S = 1.0  # At the exit, which a thread that is still inside torch would crash.
GROUP_BUILDER_S = 0.5  # For a thread that was building a group to see its store closed.
SWALLOWED_S = 1.0  # A script that runs on so long after an abort has caught it.
ABORT_LOST_S = 0.5  # A rank that has not answered by then is stuck in Gloo, and kills itself.
ARRIVALS_S = 0.3  # For the other ranks to reach the collective that has broken this one.
VERDICT_S = 10.0  # A rank that Gloo is ending stays so long, for its evidence to be taken.
GLOO_FIND_S = 0.25  # For Gloo's new thread to name itself and begin to poll.
GLOO_FIND_AGAIN_S = 0.0002  # That is on the path of every restart.
GLOO_PEERS_S = 0.01  # Before a hang-up, for peers to finish what they were sending.
GLOO_TOLD_PEERS_S = 0.2  # The same, when the agent has each of them cut its own side.
DEVICE_ANSWER_S = 0.05  # The driver may block behind a stuck kernel.
DEVICE_DRAIN_S = 0.15  # Work that is still queued by then waits for a peer.
RECORDER_S = 2.0  # Reading NCCL's flight recorder can block with the device.
NCCL_QUIET_S = 0.05  # A thread that is merely slow has moved by then.
NCCL_IN_CALL_S = 0.5  # One that waits on the attempt's store is freed before this.
NCCL_CLEANUP_S = 1.0  # For the device's queue, when the script has code of its own to run.

# Snapshots and checkpoints.
SNAPSHOT_SHARE = 0.018  # Of training time, at the default interval: the aim is under 2%.
DISK_SHARE = 0.05  # Timed checkpoints keep the disk busy for no more of the time.
MAX_BETWEEN_SAVES_S = 600.0  # The most that the loss of all nodes costs, if the disk keeps up.
HOLD_VOTE_S = 0.5  # However far apart its ranks vote, a group sends two bundles a second.
REPLICATE_AGAIN_S = 1.0  # After a copy has failed, so that a broken link is not kept busy.
WRITER_PROGRESS_S = 1.0  # How often a writer says that it is getting on.
DISK_NOTICE_S = 30.0  # A working file server is seldom silent for so long.
SAVE_QUIET_S = 10.0  # A folder that has changed since may be that of another job's save.
DISK_S = 600.0  # It may be failing over, which takes minutes.
DISK_AFTER_STOP_S = 30.0  # The same after a stop signal, unless --shutdown-timeout is longer.
SETTLE_S = 1800.0  # For the last checkpoint, however steadily it is written.
WRITE_AGAIN_S = (0.5, 2.0)  # Before each further try. All fit into the 30 s of a scheduler's stop.
PEER_FAILED_S = 5.0  # A rank that has left its loop by an exception has been judged by then.
RANKS_NOTICE_S = 60.0  # Ranks that start together have reached their loop by then.
GRANT_S = 3600.0  # For the other ranks' votes, which may follow a long validation.
STRANGERS_LOCK_S = 0.2  # Two jobs that take a directory's lock at once both let go, and try again.
SHOW_FILES_S = 10.0  # NFS remembers for seconds that a name was absent.
READ_AGAIN_S = (0.02, 0.2, 1.0)  # The pauses before a read that has failed is tried again.

# Health checks and hooks.
CHECK_FILES_S = 5.0  # Directories give up sooner by themselves; sysfs answers at once or never.
OTHER_CHECKS_S = 1.0  # Once one has failed, the others can only add to the words.
RECENT_XID_S = 3600.0  # A fault that lasts shows in another check; a GPU that was reset is fit.
STORAGE_ANSWER_S = 2.0  # Shared storage that has died must not use up the node's own deadline.
HOOK_S = 60.0  # Enough for a request to time out and be tried again.
LAST_HOOK_S = 10.0  # The launcher's exit waits for it, and a scheduler's stop may leave only 30 s.
LIVE_S = 30.0  # The loop waits for seconds at most, and for 23 s as the launcher ends.

# Progress.
IDLE_NOTICE_S = 30.0  # A file server that works is seldom silent for so long.
SET_UP_NOTICE_S = 300.0  # Outside the loop, a script may compile, convert its data or evaluate.
SET_UP_S = 20.0  # There, however short --progress-timeout is: torch imports much at first use.
MAX_USUAL_S = 3600.0  # Two long outages must not put off the notice of a third for ever.
PAUSE_S = 5.0  # With nothing moving for less, a script may only be logging or opening a file.
WARM_UP_S = 1.0  # A first step that is slower by less has had no compiling or loading to do.
STRAGGLER_PERIOD_S = 12.5  # Three reports, to tell whether a rank is still behind.
SHORTEST_PAUSE_S = 1.0  # No shorter stillness is worth telling from a step.

# Code that changes on disk.
FIRST_LOOK_S = 1.0  # After a standby's last work: its template may be days old.
LOOK_EVERY_S = 10.0  # Also how long an installer must have been quiet before a new import.

# Commands.
LIST_JOB_S = 2.0  # A launcher answers at once, unless it is stopped.
ASK_JOB_S = 15.0  # For ranks, which takes a collection of diagnostics, or a long report.
TEE_S = 0.1  # Too short for a reader to notice.
GROUPLESS_AFTER_S = 10.0  # For --inject, a script that has begun no group by then needs none.
CAUGHT_S = 5.0  # An injected exception that has failed no rank by then was caught.
AWAIT_FAULT_S = 10.0  # It comes as soon as the node's other ranks have done the step too.
STEP_END_S = 300.0  # For `regroup restart` and `drain`. Longer than most validation passes.
RESUME_S = 600.0  # After that, for the next attempt to have loaded its model.
DRILL_TIMEOUT_S = 60.0  # For a verdict or a recovery, on top of five hang timeouts.
DRILL_AFTER_S = 2.0  # A drill strikes once the first, slow steps are over.
DRILL_HANG_TIMEOUT_S = 10.0  # torch's own would make a drill take half an hour.
DRILL_TRAIN_ON_S = 1.0  # A restart that fails again mostly does so at once.
DRILL_UNBROKEN_S = 20.0  # Enough steps to compare the resumed runs with.
DRILL_ASK_S = 0.5  # Each question costs the ranks a collection of diagnostics.
