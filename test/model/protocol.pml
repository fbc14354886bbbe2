/* Three ranks take a few steps of docs/protocol.md, each with any algorithm. Spin checks that a step
 * which succeeds has read that step's data, and that no rank waits for ever. A rank is one block.
 *
 * With -DDEATH one rank may die at any point, and lose any store that it has under way. With
 * -DIMPATIENCE it may give up in any wait. VICTIM is that rank. Every other macro
 * in an #ifdef seeds a bug.
 */

#include "memory.pml"

#define RANKS 3
#define STEPS 3
#ifndef VICTIM
#define VICTIM 2
#endif
/* It has all the rows of a lookup, and so waits for no data. */
#define SENDER 0

/* Data is the number of its step. A slot starts empty. */
#define CLEARED 100
#define GARBAGE 101
#define isFull(bits) (bits != 0 && bits != CLEARED)

/* A header's tag wraps in step 3. */
#define tag (1 + step % 3)
#ifdef ORDERED_TAGS
#define isTag(bits) (bits >= tag)
#else
#define isTag(bits) (bits == tag)
#endif

/* The words that one peer writes in a heap. */
#define WORDS 8
#ifdef SINGLE_HEADER
#define header 0
#else
#define header (step % 2)
#endif
#ifdef SINGLE_SLOT
#define slot 2
#else
#define slot (2 + step % 2)
#endif
#define resultSlot (2 + slot)
#define opening 6
#define closing 7

/* The words that peers read. */
#define input 0
#define staging 1
#define result 2

mtype = { push, pushTwoShot, pushLookup, flaggedLookup, oneShot, twoShot, lentOneShot, lentTwoShot }

typedef Inbox {
  Word at[WORDS]
}

typedef Heap {
  Inbox from[RANKS - 1];
  Word area[3]
}

Heap heaps[RANKS];
mtype plan[STEPS + 1];
bool dead;
/* The step in which a rank gave up. A fence makes it known before anything that follows. */
byte abortedAt[RANKS];

/* A rank's peers are its turns 0 and 1. */
#define peer(turn) ((me + 1 + turn) % RANKS)
#define fromPeer(turn) heaps[me].from[turn]
#define toPeer(turn) heaps[peer(turn)].from[1 - turn]
#define own heaps[me]
#define lent (plan[step] == lentOneShot || plan[step] == lentTwoShot)

#define hasAborted(turn) (abortedAt[peer(turn)] != 0 && abortedAt[peer(turn)] <= step)
#define anyAborted (hasAborted(0) || hasAborted(1))

/* Ending a kernel completes only the stores to the rank's own memory. */
inline endKernel() {
  land(own.area[input], OWNER);
  land(own.area[staging], OWNER);
  land(own.area[result], OWNER);
  for (i : 0 .. 7) { land(fromPeer(i / 4).at[2 + i % 4], OWNER) }
  i = 0
}

inline mayDie() {
  if
#ifdef DEATH
  :: me == VICTIM -> goto die
#endif
  :: true
  fi
}

inline send(field, bits) {
  atomic { mayDie(); store(toPeer(0).at[field], PEER, bits); store(toPeer(1).at[field], PEER, bits) }
}

inline write(field, bits) {
  atomic { mayDie(); store(own.area[field], OWNER, bits) }
}

inline release(field) {
  atomic {
    mayDie();
#ifndef RELAXED_FLAGS
    endKernel();
    for (i : 0 .. 2 * WORDS - 1) { land(toPeer(i / WORDS).at[i % WORDS], PEER) }
    if
    :: me == SENDER -> land(heaps[1].area[staging], PEER); land(heaps[2].area[staging], PEER)
    :: else
    fi;
    i = 0;
#endif
    store(toPeer(0).at[field], PEER, step);
    store(toPeer(1).at[field], PEER, step)
  }
}

#define isAwaited(field, bits) (field < 2 -> isTag(bits) : (field < opening -> isFull(bits) : bits == step))
#define hasLanded(turn, field) isAwaited(field, fromPeer(turn).at[field].value)
#define canLand(turn, field) isAwaited(field, fromPeer(turn).at[field].flying[PEER])
#define shows(turn, field) (hasLanded(turn, field) || canLand(turn, field))

inline observe(turn, field) {
  if
  :: hasLanded(turn, field)
  :: canLand(turn, field) -> land(fromPeer(turn).at[field], PEER)
  fi
}

/* Step::await, for the word of one peer or of both. A word that changes too soon shows as a hang. */
inline await(first, second, field) {
  if
  :: shows(first, field) && shows(second, field) -> observe(first, field); observe(second, field)
#ifndef NO_LIVENESS
  :: dead && (peer(first) == VICTIM && !hasLanded(first, field) ||
              peer(second) == VICTIM && !hasLanded(second, field)) -> goto fail
#endif
#ifndef NO_ABORTS
  :: anyAborted -> goto fail
#endif
#ifdef IMPATIENCE
  :: me == VICTIM -> goto fail
#endif
  fi
}

inline awaitHeaders() {
#ifdef NO_HEADER_WAIT
  skip
#else
  atomic { await(0, 1, header) }
#endif
}

inline read(word) {
  mayLand(word, OWNER);
  mayLand(word, PEER);
  wrong = wrong || word.value != step
}

inline readPeers(field) {
  atomic { read(heaps[peer(0)].area[field]); read(heaps[peer(1)].area[field]) }
}

inline receive(first, second, field) {
  atomic {
    await(first, second, field);
    wrong = wrong || fromPeer(first).at[field].value != step || fromPeer(second).at[field].value != step
  }
#ifndef NO_EMPTYING
  atomic {
    store(fromPeer(first).at[field], OWNER, CLEARED);
    if
    :: first != second -> store(fromPeer(second).at[field], OWNER, CLEARED)
    :: else
    fi
  }
#endif
}

inline flagWithoutRelease(field) {
  atomic { mayDie(); store(toPeer(0).at[field], PEER, step); store(toPeer(1).at[field], PEER, step) }
}

inline lookForAbort() {
#ifdef NO_ABORT_CHECK
  skip
#else
  if
  :: anyAborted -> goto fail
  :: else
  fi
#endif
}

#ifdef NO_CLOSING_BARRIER
#define awaitClosing() skip
#else
#define awaitClosing() atomic { await(0, 1, closing) }
#endif

inline close() {
  release(closing);
  awaitClosing()
}

/* The opening flags of inputs that are read in place order nothing, and are left out. */
inline pull() {
  if
  :: lent -> awaitHeaders(); readPeers(input)
  :: else ->
    write(staging, step);
    release(opening);
    awaitHeaders();
#ifndef NO_OPENING_BARRIER
    atomic { await(0, 1, opening) }
#endif
    readPeers(staging)
  fi;
  if
  :: plan[step] == twoShot || plan[step] == lentTwoShot ->
    write(result, (wrong -> GARBAGE : step));
    close();
    lookForAbort();
    readPeers(result)
  :: else ->
    /* The look may come at any time after the reads, and sees least at once. */
    atomic { flagWithoutRelease(closing); lookForAbort() }
    awaitClosing()
  fi
}

active [RANKS] proctype rank() {
  byte me = _pid;
  byte step = 1;
  byte i;
  bool wrong;

  do
  :: step > STEPS -> goto done
  :: else ->
    atomic {
      if
      :: plan[step] != 0
      :: plan[step] == 0 ->
        if
        :: plan[step] = push
        :: plan[step] = pushTwoShot
        :: plan[step] = pushLookup
        :: plan[step] = flaggedLookup
        :: plan[step] = oneShot
        :: plan[step] = twoShot
        :: plan[step] = lentOneShot
        :: plan[step] = lentTwoShot
        fi
      fi;
      /* An earlier kernel has written it. */
      own.area[input].value = (lent -> step : GARBAGE)
    }
    send(header, tag);
    if
    :: plan[step] == push ->
      send(slot, step);
      receive(0, 1, slot);
      awaitHeaders()
    :: plan[step] == pushTwoShot ->
      send(slot, step);
      receive(0, 1, slot);
      send(resultSlot, step);
      receive(0, 1, resultSlot);
      awaitHeaders()
    :: plan[step] == pushLookup ->
      if
      :: me == SENDER -> send(slot, step)
      :: else -> receive((RANKS - 1 - me), (RANKS - 1 - me), slot)
      fi;
      awaitHeaders()
    :: plan[step] == flaggedLookup ->
      awaitHeaders();
      if
      :: me == SENDER ->
        atomic { store(heaps[1].area[staging], PEER, step); store(heaps[2].area[staging], PEER, step) }
      :: else
      fi;
      close();
      if
      :: me != SENDER -> atomic { read(own.area[staging]) }
      :: else
      fi
    :: else -> pull()
    fi;
    atomic { assert(!wrong); endKernel(); own.area[input].value = GARBAGE; step++ }
  od;

fail:
  atomic { abortedAt[me] = step; own.area[input].value = GARBAGE; goto done }

die:
  /* Whatever has not landed by now never does. */
  atomic {
    for (i : 0 .. 2 * WORDS - 1) { lose(toPeer(i / WORDS).at[i % WORDS]) }
    dead = true
  }

done:
  skip
}
