package fake_test

import (
	"slices"
	"testing"
	"time"

	"ipoibd/internal/testing/fake"
	"ipoibd/verbs"
)

const delay = 5 * time.Microsecond

// timesOf returns how long after now each of h's next n completions comes.
func timesOf(f *fake.Fabric, h *host, n int) (times []time.Duration) {
	for start := f.Now(); len(times) < n && f.Step(start.Add(time.Second)); {
		for range h.poll() {
			times = append(times, f.Now().Sub(start))
		}
	}
	return times
}

func TestMessagesFollowEachOtherAtTheLineRate(t *testing.T) {
	const size, each = 918, 8 * time.Microsecond // 1,000 bytes on the wire
	want := []time.Duration{delay + each, delay + 2*each, delay + 3*each}
	for _, kind := range []verbs.QPType{verbs.RC, verbs.UD} {
		f := fake.New(1)
		f.SetWire(fake.Wire{Rate: fake.Gigabit, Delay: delay})
		a, b := newPair(f, kind)
		must(b.qp.PostRecv(slices.Concat(b.recv(0, 1024), b.recv(1024, 2048), b.recv(2048, 3072))))
		if sends := slices.Repeat(a.send(0, size), 3); kind == verbs.RC {
			must(a.qp.PostSend(sends))
		} else {
			must(a.qp.PostSendTo(must(a.dev.CreateAH(b.adapter.Vector())), b.qp.QPN(), 0, sends))
		}
		if got := timesOf(f, b, 3); !slices.Equal(got, want) {
			t.Errorf("%v: arrivals after %v, want %v", kind, got, want)
		}
		if f.Advance(delay); a.poll() != 3 {
			t.Errorf("%v: not all sends have completed", kind)
		}
	}
}

func TestSendersShareTheReceiversLink(t *testing.T) {
	f := fake.New(1)
	f.SetWire(fake.Wire{Rate: fake.Gigabit, Delay: delay})
	a, b := newPair(f, verbs.UD)
	c, _ := newPair(f, verbs.UD)
	must(b.qp.PostRecv(slices.Concat(b.recv(0, 1024), b.recv(1024, 2048))))
	for _, h := range []*host{a, c} {
		must(h.qp.PostSendTo(must(h.dev.CreateAH(b.adapter.Vector())), b.qp.QPN(), 0, h.send(0, 918)))
	}
	if got, want := timesOf(f, b, 2), []time.Duration{13 * time.Microsecond, 21 * time.Microsecond}; !slices.Equal(got, want) {
		t.Errorf("arrivals after %v, want %v", got, want)
	}
}

func TestARefusedSenderKeepsToTheRNRTimer(t *testing.T) {
	const period, early = rnrWait + 2*delay, 7 * time.Microsecond
	for _, refusals := range []time.Duration{1, 8, 9, 100, 20_000} {
		f := fake.New(1)
		f.SetWire(fake.Wire{Delay: delay})
		a, b := newPair(f, verbs.RC)
		must(a.qp.PostSend(a.send(0, 100)))
		steps := 0
		for until := f.Now().Add(delay + refusals*period - early); f.Step(until); {
			steps++
		}
		must(b.qp.PostRecv(b.recv(0, 100)))
		if got := timesOf(f, b, 1); !slices.Equal(got, []time.Duration{early}) || steps > 200 {
			t.Errorf("after %d refusals in %d steps, the message took %v more, want %v", refusals, steps, got, early)
		}
	}
}

func TestATurnPaysForItsCallsBeforeItsPostsTakeEffect(t *testing.T) {
	const cost = 2*time.Microsecond + 3*time.Microsecond + time.Millisecond
	for _, late := range []string{"send", "receive"} {
		f := fake.New(1)
		f.SetWire(fake.Wire{Delay: delay})
		f.SetCosts(fake.Costs{Packet: 2 * time.Microsecond, Kibibyte: time.Microsecond, Command: time.Millisecond})
		a, b := newPair(f, verbs.RC)
		first, second := func() { must(b.qp.PostRecv(b.recv(0, 100))) }, func() { must(a.qp.PostSend(a.send(0, 100))) }
		if late == "receive" {
			first, second = second, first
		}
		queue := fake.Queue{Fabric: f}
		queue.SendFrame(make([]byte, 3072))
		first()
		spent := f.Meter(func() {
			must(queue.Read(make([]byte, 4096)))
			must(a.dev.CreateCQ(1, nil))
			second()
		})
		if got := timesOf(f, b, 1); spent != cost || len(got) != 1 || got[0] < cost || got[0] > cost+rnrWait+2*delay {
			t.Errorf("with a late %s, the turn cost %v and the message took %v; want both near %v", late, spent, got, cost)
		}
	}
}
