/* Three ranks take two steps of push_in_turns (docs/protocol.md). Spin checks that every slot holds
 * the right shot of the right step when it is read, and that no rank waits for ever. Each macro in an
 * #ifdef seeds a bug.
 */

#include "memory.pml"

#define RANKS 3
#define STEPS 2

/* A count of rounds has the step and the phase. Data is the count that publishes it. */
#define scattered (4 * step + 1)
#define reduced (4 * step + 2)
#define gathered (4 * step + 3)

/* What one peer writes in a heap. */
typedef Inbox {
  Word slot;
  byte header;
  byte rounds
}

typedef Heap {
  Inbox from[RANKS]
}

Heap heaps[RANKS];

#define receiver(turn) ((me + 1 + turn) % RANKS)
#define sender(turn) ((me + 2 * RANKS - 1 - turn) % RANKS)
#define to(turn) heaps[receiver(turn)].from[me]
#define of(turn) heaps[me].from[sender(turn)]

inline announce(turn, count) {
  atomic {
#ifndef RELAXED_FLAGS
    land(to(turn).slot, PEER);
#endif
    to(turn).rounds = count
  }
}

inline read(turn, count) {
  atomic { mayLand(of(turn).slot, PEER); assert(of(turn).slot.value == count) }
}

inline takeTurn(turn, count) {
  atomic { store(to(turn).slot, PEER, count) }
  announce(turn, count);
  of(turn).rounds >= count
}

active [RANKS] proctype rank() {
  byte me = _pid;
  byte step;

  for (step : 1 .. STEPS) {
    /* An earlier kernel has staged its input where the slots are. */
    atomic { of(0).slot.value = 0; of(1).slot.value = 0 }
    atomic { to(0).header = step; to(1).header = step }
#ifndef NO_HEADER_WAIT
    of(0).header >= step && of(1).header >= step;
#endif
    takeTurn(0, scattered);
    takeTurn(1, scattered);
    read(0, scattered);
    read(1, scattered);
    announce(0, reduced);
    announce(1, reduced);
#ifndef NO_MIDDLE_BARRIER
    of(0).rounds >= reduced && of(1).rounds >= reduced;
#endif
    takeTurn(0, gathered);
    read(0, gathered);
    takeTurn(1, gathered);
    read(1, gathered)
  }
}
