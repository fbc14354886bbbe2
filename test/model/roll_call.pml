/* Two GPUs each run a chain of kernels for each of two groups, and have room for only one kernel of
 * each group. Spin checks that letting the next kernel start early never keeps a peer's kernel out.
 *
 * A kernel admits the next when the peer's kernel has answered the roll call, or when it ends. With
 * -DAT_ONCE it does so without asking, which seeds a bug.
 */

#define GROUPS 2
#define ROOM GROUPS
#define KERNELS 4

/* These count a stream's kernels that have started, admitted the next one, and ended. */
typedef Stream {
  byte started;
  byte admitted;
  byte ended
}

Stream streams[2 * GROUPS];
byte resident[2];

#define gpu (_pid % 2)
#define own streams[_pid]
#define peer streams[_pid ^ 1]

#ifdef AT_ONCE
#define mayAdmit true
#else
#define mayAdmit (peer.started > own.admitted)
#endif

/* A kernel sends once it has started and the kernel ahead has ended. */
#define peerHasSent (peer.started > own.ended && peer.ended >= own.ended)

active [2 * GROUPS] proctype stream() {
  do
  :: atomic {
       own.started < KERNELS && own.started == own.admitted && resident[gpu] < ROOM ->
       own.started++;
       resident[gpu]++
     }
  :: atomic { own.admitted < own.started && mayAdmit -> own.admitted++ }
  :: atomic {
       own.ended < own.started && peerHasSent ->
       own.ended++;
       own.admitted = (own.admitted < own.ended -> own.ended : own.admitted);
       resident[gpu]--
     }
  :: own.ended == KERNELS -> break
  od
}
