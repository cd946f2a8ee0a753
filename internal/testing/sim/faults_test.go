package sim

import (
	"time"

	"ipoibd/internal/config"
	"ipoibd/internal/packet"
	"ipoibd/internal/testing/fake"
)

// fault does harm to a machine or around it, and returns how to mend that, or nil.
type fault struct {
	name     string
	ofFabric bool // recovery may take 10 s instead of 5
	strike   func(*machine) (mend func())
}

var faults = []fault{
	{"a lossy wire", true, func(m *machine) func() {
		delay := m.anyScale(20 * time.Millisecond)
		m.fabric.SetWire(fake.Wire{
			Delay: delay, Jitter: 3 * delay, Loss: pick(m.world, 0.01, 0.1, 0.3), Duplicate: pick(m.world, 0, 0.3),
		})
		return m.cleanWire
	}},
	{"congestion", true, func(m *machine) func() { return m.congest(m.flowFrom(m)) }},
	{"a cut cable", true, func(m *machine) func() {
		m.adapter.SetCable(false)
		return func() { m.adapter.SetCable(true) }
	}},
	{"a cut in mid-message", true, func(m *machine) func() {
		m.adapter.CutMidMessage()
		m.sendLong()
		return func() { m.adapter.SetCable(true) }
	}},
	{"death in mid-message", false, func(m *machine) func() {
		m.adapter.CutMidMessage()
		m.sendLong()
		return func() {
			m.crash(true)
			m.adapter.SetCable(true)
			m.boot()
		}
	}},
	{"many deaths in mid-message", false, func(m *machine) func() {
		for range 8 {
			m.visit(true)
		}
		return nil
	}},
	{"SIGTERM", false, func(m *machine) func() {
		m.terminate()
		return m.restart
	}},
	{"a crash", false, func(m *machine) func() {
		m.crash(m.chance(0.5))
		return m.boot
	}},
	{"a crash of all", false, func(m *machine) func() {
		for _, each := range m.machines {
			each.crash(m.chance(0.5))
		}
		return func() {
			for _, each := range m.machines {
				each.boot()
			}
		}
	}},
	{"SIGSTOP", false, func(m *machine) func() { return m.freeze(m.threads...) }},
	{"SIGSTOP under a flood", false, func(m *machine) func() {
		back := m.flowFrom(m)
		f := flow{from: back.to, to: m}
		stop, thaw, mended := m.every(20*time.Millisecond, func() { m.send(f, leastSize, 1) }), func() {}, false
		m.fabric.After(50*time.Millisecond, func() { // by when it is connected
			if !mended {
				thaw = m.freeze(m.threads...)
			}
		})
		return func() {
			mended = true
			stop()
			thaw()
		}
	}},
	{"a starved thread", false, func(m *machine) func() {
		if len(m.threads) == 0 {
			return nil
		}
		return m.freeze(pick(m.world, m.threads...))
	}},
	{"an overloaded host", false, func(m *machine) func() {
		was := m.latency
		if was > 3*time.Millisecond {
			return nil
		}
		m.latency = 200 * time.Millisecond
		return func() { m.latency = was }
	}},
	{"slow flushes", false, func(m *machine) func() {
		m.adapter.SetFlushDelay(time.Second)
		return func() { m.adapter.SetFlushDelay(0) }
	}},
	{"port down", true, func(m *machine) func() {
		m.adapter.SetPort(false)
		return func() { m.adapter.SetPort(true) }
	}},
	{"device removal", true, func(m *machine) func() {
		m.adapter.Fatal()
		return nil
	}},
	{"a new LID", true, func(m *machine) func() {
		if m.link.infiniBand {
			m.adapter.ChangeLID()
		}
		return nil
	}},
	{"a new subnet manager", true, func(m *machine) func() {
		m.fabric.ChangeSM()
		return nil
	}},
	{"a P_Key that moves", true, func(m *machine) func() {
		m.adapter.SetPKeys(0x8001)
		return func() { m.adapter.SetPKeys(0x8001, m.cfg.PKey) }
	}},
	{"a new underlay address", true, func(m *machine) func() {
		m.adapter.SetAddr(address(underlayPrefix, (1+m.rng.IntN(100))<<8|m.number))
		if m.cfg.Discovers() {
			return nil
		}
		return func() { m.adapter.SetAddr(m.underlay) }
	}},
	{"a failing call", true, func(m *machine) func() {
		m.adapter.FailRandomly(pick(m.world, 0.02, 0.3, 1), fake.Call(m.rng.IntN(int(fake.CallCount))))
		return m.adapter.StopFailing
	}},
	{"failing connections", true, func(m *machine) func() {
		m.adapter.FailRandomly(pick(m.world, 0.05, 0.3), fake.CallCreateQP, fake.CallModify, fake.CallPostSend,
			fake.CallPostSRQRecv, fake.CallSendMAD, fake.CallAccept, fake.CallEstablish, fake.CallDisconnect)
		return m.adapter.StopFailing
	}},
	{"a stranger", false, func(m *machine) func() {
		m.visit(false)
		return nil
	}},
	{"a tiny backlog", false, func(m *machine) func() {
		m.reload(func(c *config.Config) { c.Backlog = 1 })
		return func() { m.reload(func(c *config.Config) { c.Backlog = config.Default().Backlog }) }
	}},
	{"a new MTU", false, func(m *machine) func() {
		m.reload(func(c *config.Config) { c.MTU = pick(m.world, 65520, 9000, 1500) })
		return nil
	}},
	{"a peer taken out of the file", false, func(m *machine) func() {
		peers := m.cfg.Peers
		if len(peers) < 2 || len(peers) != len(m.machines)-1 {
			return nil
		}
		m.reload(func(c *config.Config) { c.Peers = peers[1:] })
		m.reroutes++
		return func() { m.reload(func(c *config.Config) { c.Peers = peers }) }
	}},
}

// freeze keeps threads from running. The adapter works on.
func (m *machine) freeze(threads ...*thread) (thaw func()) {
	set := func(until time.Time) {
		for _, t := range threads {
			t.stuckUntil = until
		}
		m.stir()
	}
	set(m.now().Add(time.Hour))
	return func() { set(time.Time{}) }
}

// restart boots a daemon that was told to stop, without waiting for it any longer.
func (m *machine) restart() {
	if m.opening != nil && m.opening.stopping {
		m.exit()
	}
	m.boot()
}

// sendLong sends a packet that takes several on the wire, if the MTU allows.
func (m *machine) sendLong() {
	f := m.flowFrom(m)
	m.send(f, f.mtu(), 1)
}

// trickles reports whether a flood would take m longer than a story waits: it has a handful of
// buffers, and its senders pause for 82 ms whenever they find none.
func (m *machine) trickles() bool {
	return m.cfg.ReceiveBuffers > 0 && m.cfg.ReceiveBuffers <= 8 && m.cfg.RNRRetryCount < 7
}

// congestionLength is a few of CoDel's intervals.
const congestionLength = 400 * time.Millisecond

// congest slows the wire, and for a while offers it twice what it takes: f as a flow that can be
// marked, and as one that cannot.
func (w *world) congest(f flow) (relieve func()) {
	const size, meanGap = 1000, time.Millisecond
	if f.to.trickles() {
		return func() {}
	}
	w.fabric.SetWire(fake.Wire{Rate: 8 * fake.Megabit, Delay: 50 * time.Microsecond})
	stop := w.every(2*meanGap, func() {
		for _, f.ecn = range [...]ecn{notECT, ect0} {
			w.send(f, size, 1)
		}
	})
	w.fabric.After(congestionLength, stop)
	return func() {
		stop()
		w.cleanWire()
	}
}

// storm mixes traffic with a few kinds of fault, then mends them all at once. It returns how
// long the link may take to recover.
func (w *world) storm() (bound time.Duration) {
	w.enter("storm")
	var kinds []fault
	bound = 5 * time.Second
	for range 1 + w.rng.IntN(4) {
		kinds = append(kinds, pick(w, faults...))
		if kinds[len(kinds)-1].ofFabric {
			bound = 10 * time.Second
		}
	}
	var mends []func()
	stopTraffic := w.every(pick(w, 40*time.Millisecond, 150*time.Millisecond, time.Second), w.burst)
	stopFaults := w.every(pick(w, 300*time.Millisecond, 2*time.Second), func() {
		f, m := pick(w, kinds...), pick(w, w.machines...)
		m.logf("FAULT %s", f.name)
		undo := f.strike(m)
		mend := func() {
			if undo != nil {
				m.logf("MENDED %s", f.name)
				undo()
				undo = nil
			}
		}
		mends = append(mends, mend)
		w.fabric.After(w.upTo(8*time.Second>>w.rng.IntN(6)), mend)
	})
	w.pass(time.Second + w.upTo(9*time.Second))
	stopTraffic()
	stopFaults()
	for _, mend := range mends {
		mend()
	}
	return bound
}

// flowFrom returns a random flow from m to another machine.
func (w *world) flowFrom(m *machine) flow {
	to := w.machines[(m.number+w.rng.IntN(len(w.machines)-1))%len(w.machines)]
	return w.drawFlow(m, to, w.rng.IntN(m.cfg.Workers))
}

// burst sends packets of one flow, of any size that the sender's interface allows.
func (w *world) burst() {
	f := w.flowFrom(pick(w, w.machines...))
	if w.chance(0.05) {
		f.to, f.family = nil, 0
	}
	if w.chance(0.2) {
		w.train(f)
		return
	}
	count := pick(w, 1, 1, 2, 5, 12, 80)
	for range count {
		size, segments := leastSize+w.rng.IntN(200), 1
		switch {
		case count > 12 || w.chance(0.5):
		case w.chance(0.1) && f.family == 0:
			size = f.from.cfg.MTU
		case w.chance(0.3) && f.from.cfg.Offload:
			size, segments = min(f.mtu(), 1500), 2+w.rng.IntN(12)
		default:
			size += w.rng.IntN(f.mtu()-size) >> w.rng.IntN(4)
		}
		w.send(f, size, segments)
	}
}

// train sends packets whose segments are of one size, as a bulk sender does. Now and then another
// flow's packet comes between them, or a shorter one of their own.
func (w *world) train(f flow) {
	size := leastSize + 1 + w.rng.IntN(min(f.mtu(), 1500)-leastSize)>>w.rng.IntN(5)
	other := f
	other.ecn ^= ect0
	for range pick(w, 2, 3, 6, 12) {
		switch {
		case w.chance(0.1):
			w.send(other, size, 1)
		case w.chance(0.11):
			w.send(f, size-1, 1)
		case !f.from.cfg.Offload || w.chance(0.6):
			w.send(f, size, 1)
		case size < 200 && w.chance(0.3):
			w.send(f, size, packet.MaxUDPSegments+w.rng.IntN(3)) // Newer kernels send more than older ones take.
		default:
			w.send(f, size, 2+w.rng.IntN(6))
		}
	}
}
