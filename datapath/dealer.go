package datapath

import (
	"sync"
	"sync/atomic"

	"ipoibd/internal/packet"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

// dealer shares out datagrams, which all complete at the first receiver, when that falls behind.
// Until then they stay where they are, since waking another thread costs more than a few writes.
//
// A flow's hash names the one other receiver that may have it. The flow goes there only when the
// first holds none of it, and comes back only when the other has written all that it was dealt.
type dealer struct {
	hands      []hand // by worker, and the first is never open; empty but in the first receiver of several
	classifier packet.Classifier
}

// hand is what one turn deals to a receiver.
type hand struct {
	to        *inbox
	open      bool // its flows go there in this turn
	datagrams []verbs.Completion
}

// inbox takes batches of datagrams from the dealer to another receiver's backlog.
type inbox struct {
	bell      *bell        // nil if nothing is dealt to it
	unwritten atomic.Int32 // dealt, and not yet given to the host
	pending   atomic.Bool  // lets the receiver skip the lock
	mu        sync.Mutex
	datagrams []verbs.Completion // at most all the buffers
}

func (d *dealer) init(workers []*Worker, buffers int) {
	d.hands = make([]hand, 1, len(workers))
	for _, w := range workers[1:] {
		to := &w.receiver.inbox
		to.bell, to.datagrams = w.receiver.mailbox.bell, make([]verbs.Completion, 0, buffers)
		d.hands = append(d.hands, hand{to: to, datagrams: make([]verbs.Completion, 0, buffers)})
	}
}

// deal takes other receivers' datagrams out of what has just entered the backlog. Those that it
// leaves although they might have gone are written in this turn, because the backlog is short.
func (d *dealer) deal(b *backlog, r *datagramReceiver) {
	if len(d.hands) == 0 {
		return
	}
	for i := 1; i < len(d.hands); i++ {
		d.hands[i].open = b.long() || d.hands[i].to.unwritten.Load() > 0
	}
	// Even with no hand open the classifier must see each, to know the flows of later fragments.
	b.removeUnseen(func(done *polled) bool {
		t := tagOf(done.ID)
		if t.request != requestDatagramRecv || done.Status != verbs.StatusSuccess {
			return false
		}
		_, payload, _ := wire.ParseHeader(r.frame(t, done))
		h := &d.hands[d.classifier.Flow(payload)%packet.Flow(len(d.hands))]
		if h.open {
			h.datagrams = append(h.datagrams, done.Completion)
		}
		return h.open
	})
	for i := range d.hands {
		if h := &d.hands[i]; len(h.datagrams) > 0 {
			h.to.put(h.datagrams)
			h.datagrams = h.datagrams[:0]
		}
	}
}

func (in *inbox) put(datagrams []verbs.Completion) {
	in.unwritten.Add(int32(len(datagrams)))
	in.mu.Lock()
	in.datagrams = append(in.datagrams, datagrams...)
	first := !in.pending.Swap(true)
	in.mu.Unlock()
	if first {
		in.bell.ring()
	}
}

// written notes that the host has been given so many datagrams.
func (in *inbox) written(n int) {
	if in.bell != nil {
		in.unwritten.Add(int32(-n))
	}
}

// moveTo passes on as many datagrams as b has room for, and reports whether there were any.
func (in *inbox) moveTo(b *backlog) bool {
	if !in.pending.Load() {
		return false
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	n := min(len(in.datagrams), b.room())
	b.push(in.datagrams[:n])
	in.datagrams = in.datagrams[:copy(in.datagrams, in.datagrams[n:])]
	in.pending.Store(len(in.datagrams) > 0)
	return n > 0
}
