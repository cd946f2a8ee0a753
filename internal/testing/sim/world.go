package sim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"runtime/debug"
	"time"

	"ipoibd/internal/testing/fake"
)

// maxTurnsPerMachine is far more than any story needs.
const maxTurnsPerMachine = 500_000

// world is one run of the simulation.
type world struct {
	fabric   *fake.Fabric
	rng      *rand.Rand
	link     link
	machines []*machine
	hosts    hosts
	ledger   *ledger   // the hosts, unless a story has its own
	trace    io.Writer // nil unless the run is a replay

	began     time.Time
	phase     string
	stirred   []*machine // something may have woken them
	turns     int
	strangers int
}

// verdict is what a run panics with when an invariant does not hold.
type verdict struct{ error }

// simulate tells a story in a new world, and returns the first invariant that did not hold.
func simulate(seed uint64, trace io.Writer, story func(*world)) (w *world, err error) {
	w = &world{fabric: fake.New(seed), trace: trace}
	w.rng, w.began, w.ledger = w.fabric.Rand(), w.fabric.Now(), newLedger(w)
	w.hosts = w.ledger
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case verdict:
			err = cause.error
		default:
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
		if err = errors.Join(w.fabric.Err(), err); err != nil {
			err = fmt.Errorf("%s, at %v: %w", w.phase, w.age(), err)
		}
	}()
	story(w)
	return w, nil
}

func (w *world) failf(format string, args ...any) { panic(verdict{fmt.Errorf(format, args...)}) }

func (w *world) now() time.Time { return w.fabric.Now() }

func (w *world) age() time.Duration { return w.now().Sub(w.began) }

func (w *world) enter(phase string) {
	if w.fabric.Err() != nil {
		w.failf("the fabric was misused")
	}
	w.phase = phase
	w.logf("---- %s", phase)
}

func (w *world) logf(format string, args ...any) {
	if w.trace != nil {
		_, _ = fmt.Fprintf(w.trace, "%10.6f %s\n", w.age().Seconds(), fmt.Sprintf(format, args...))
	}
}

// logger returns a node's log, which goes to the trace.
func (w *world) logger(m *machine) *slog.Logger {
	if w.trace == nil {
		return slog.New(slog.DiscardHandler)
	}
	return slog.New(traceHandler{Handler: slog.DiscardHandler, machine: m})
}

type traceHandler struct {
	slog.Handler
	machine *machine
}

func (traceHandler) Enabled(context.Context, slog.Level) bool { return true }

func (h traceHandler) Handle(_ context.Context, r slog.Record) error {
	line := r.Message
	for attr := range r.Attrs {
		line += " " + attr.String()
	}
	h.machine.logf("%s", line)
	return nil
}

// pass lets time go by.
func (w *world) pass(d time.Duration) { w.await(d, func() bool { return false }) }

// await lets time go by until done, and reports whether that came within the limit.
func (w *world) await(limit time.Duration, done func() bool) bool {
	for end := w.now().Add(limit); !done(); {
		for _, m := range w.stirred {
			m.isStirred = false
			m.plan()
		}
		w.stirred = w.stirred[:0]
		if !w.fabric.Step(end) {
			return false
		}
	}
	return true
}

// every calls do at random intervals of up to gap, until stop is called.
func (w *world) every(gap time.Duration, do func()) (stop func()) {
	stopped := false
	var again func()
	again = func() {
		if !stopped {
			do()
			w.fabric.After(w.upTo(gap), again)
		}
	}
	w.fabric.After(w.upTo(gap), again)
	return func() { stopped = true }
}

func (w *world) chance(p float64) bool { return w.rng.Float64() < p }

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.rng.Int64N(int64(d) + 1)) }

// anyScale returns up to d, with short times as likely as long ones.
func (w *world) anyScale(d time.Duration) time.Duration { return w.upTo(d >> w.rng.IntN(8)) }

func pick[T any](w *world, choices ...T) T { return choices[w.rng.IntN(len(choices))] }

// thread is a goroutine of the daemon, which runs only when something would wake it.
type thread struct {
	machine  *machine
	readable func() bool      // it has input, or said that it has more to do
	deadline func() time.Time // zero means never
	run      func(now time.Time)

	wakeAt     time.Time // of the one timer that counts
	busyUntil  time.Time // with the costs of its last turn
	stuckUntil time.Time
	ended      bool
}

// due returns when the thread wants a turn, or zero.
func (t *thread) due(now time.Time) time.Time {
	at := now
	if !t.readable() {
		at = t.deadline()
	}
	if at.IsZero() {
		return at
	}
	return latest(latest(at, now), latest(t.busyUntil, t.stuckUntil))
}

// plan makes sure that the thread is woken, after a delay of the scheduler's.
func (t *thread) plan() {
	w := t.machine.world
	now := w.now()
	at := t.due(now)
	if at.IsZero() || !t.wakeAt.IsZero() && t.wakeAt.Sub(at) <= t.machine.latency {
		return
	}
	at = at.Add(time.Microsecond + w.anyScale(t.machine.latency-time.Microsecond))
	t.wakeAt = at
	w.fabric.After(at.Sub(now), func() {
		if t.ended || !t.wakeAt.Equal(at) {
			return
		}
		t.wakeAt = time.Time{}
		t.machine.stir()
		if t.due(at).Equal(at) {
			if w.turns++; w.turns > maxTurnsPerMachine*min(len(w.machines), 20) {
				w.failf("%v, or another node, spins", t.machine)
			}
			t.busyUntil = at.Add(w.fabric.Meter(func() { t.run(at) }))
		}
	})
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
