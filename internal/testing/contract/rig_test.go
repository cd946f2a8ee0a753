package contract

import (
	"io"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/testing/fake"
	"ipoibd/verbs"
)

const (
	patience = 10 * time.Second       // for what must happen
	quiet    = 150 * time.Millisecond // for what must not
	qkey     = 0x0b1b
	depth    = 7 // rxe grants one less than a power of two
)

// rig is one open port, whose queue pairs talk to each other.
type rig struct {
	*testing.T
	dev     hca.Device
	binding hca.Binding
	is      fake.Personality // what the device is expected to be
	timed   bool             // sends time out, and are read after they are posted
	pass    func(time.Duration)
	// cut stops the next long message half-way. It may change the receiver's attributes.
	cut func(receiver *verbs.QPAttr) (mend func())

	misused bool // the clause broke a rule on purpose
	memory  hca.Memory
	unused  []byte
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func keep[T io.Closer](r *rig, object T, err error) T {
	r.Helper()
	r.must(err)
	r.Cleanup(func() { r.must(object.Close()) })
	return object
}

func (r *rig) allocate() {
	memory, err := r.dev.Allocate(1 << 20)
	r.memory = keep(r, memory, err)
	r.unused = memory.Bytes()
}

// buffer returns registered memory filled with a pattern that begins at first.
func (r *rig) buffer(size int, first byte) []byte {
	buf := r.unused[:size:size]
	r.unused = r.unused[size:]
	for i := range buf {
		buf[i] = first + byte(i%251)
	}
	return buf
}

func (r *rig) cq(channel hca.Channel) hca.CQ {
	cq, err := r.dev.CreateCQ(255, channel)
	return keep(r, cq, err)
}

func (r *rig) srq() hca.SRQ {
	srq, err := r.dev.CreateSRQ(depth)
	return keep(r, srq, err)
}

// end is a queue pair with a CQ for both of its queues.
type end struct {
	hca.QP
	cq hca.CQ
}

// end returns a queue pair in RESET.
func (r *rig) end(kind verbs.QPType, cq hca.CQ, srq hca.SRQ) end {
	qp, err := r.dev.CreateQP(hca.QPConfig{
		Type: kind, SendCQ: cq, RecvCQ: cq, SRQ: srq,
		Capacity: verbs.QPCapacity{SendDepth: depth, RecvDepth: depth, InlineBytes: 64},
	})
	return end{keep(r, qp, err), cq}
}

func (r *rig) here() verbs.AddressVector {
	b := r.binding
	return verbs.AddressVector{Port: b.Port, DLID: b.Attr.LID, Global: true, DGID: b.GID.GID, GIDIndex: b.GID.Index, HopLimit: 64}
}

func (r *rig) attr(peer verbs.QPN) verbs.QPAttr {
	return verbs.QPAttr{
		Port: r.binding.Port, PKeyIndex: r.binding.PKeyIndex, QKey: qkey,
		Path: r.here(), PathMTU: r.binding.Attr.MTU, DestQPN: peer, MinRNRTimer: 20,
		AckTimeout: 15, RetryCount: 3, RNRRetry: 7,
	}
}

func (r *rig) move(e end, attr verbs.QPAttr, states ...verbs.QPState) {
	r.Helper()
	for _, attr.State = range states {
		r.must(e.Modify(attr))
	}
}

func (r *rig) start(e end, attr verbs.QPAttr) {
	r.Helper()
	r.move(e, attr, verbs.StateInit, verbs.StateRTR, verbs.StateRTS)
}

func (r *rig) fail(e end) { r.move(e, verbs.QPAttr{}, verbs.StateError) }

func (r *rig) connect(a, b end) {
	r.start(a, r.attr(b.QPN()))
	r.start(b, r.attr(a.QPN()))
}

// pair returns a connected sender and receiver. The SRQ may be nil.
func (r *rig) pair(srq hca.SRQ) (sender, receiver end) {
	sender, receiver = r.end(verbs.RC, r.cq(nil), nil), r.end(verbs.RC, r.cq(nil), srq)
	r.connect(sender, receiver)
	return sender, receiver
}

func (r *rig) offer(to interface {
	PostRecv([]verbs.Recv) (int, error)
}, id verbs.WRID, size int,
) []byte {
	r.Helper()
	buf := r.buffer(size, 0xee)
	_, err := to.PostRecv([]verbs.Recv{{ID: id, Buf: buf, LKey: r.memory.LKey()}})
	r.must(err)
	return buf
}

func (r *rig) request(id verbs.WRID, size int, signaled bool) verbs.Send {
	return verbs.Send{ID: id, Buf: r.buffer(size, byte(id)), LKey: r.memory.LKey(), Signaled: signaled}
}

func (r *rig) send(e end, sends ...verbs.Send) {
	r.Helper()
	n, err := e.PostSend(sends)
	if n != len(sends) || err != nil {
		r.Fatalf("posted %d of %d sends: %v", n, len(sends), err)
	}
}

func (r *rig) await(what string, done func() bool) {
	r.Helper()
	const pause = 2 * time.Millisecond
	for waited := time.Duration(0); !done(); waited += pause {
		if waited > patience {
			r.Fatalf("no %s within %v", what, patience)
		}
		r.pass(pause)
	}
}

func (r *rig) next(e end) verbs.Completion {
	r.Helper()
	var c [1]verbs.Completion
	r.await("completion", func() bool {
		n, err := e.cq.Poll(c[:])
		r.must(err)
		return n == 1
	})
	return c[0]
}

func (r *rig) expect(e end, id verbs.WRID, status verbs.Status) verbs.Completion {
	r.Helper()
	c := r.next(e)
	if c.ID != id || c.Status != status || c.QPN != e.QPN() {
		r.Fatalf("completion %+v, want ID %d of QP %v with %v", c, id, e.QPN(), status)
	}
	return c
}

func (r *rig) expectNothing(e end) {
	r.Helper()
	r.pass(quiet)
	var c [1]verbs.Completion
	if n, err := e.cq.Poll(c[:]); n != 0 || err != nil {
		r.Fatalf("unexpected completion %+v, error %v", c[0], err)
	}
}

// lastWQEs counts the Last WQE Reached events that are pending for e.
func (r *rig) lastWQEs(e end) (n int) {
	for {
		event, ok, err := r.dev.NextEvent()
		r.must(err)
		if !ok {
			return n
		}
		if event.Type == verbs.EventLastWQEReached && event.QPN == e.QPN() {
			n++
		}
	}
}

func (r *rig) readable(fd int) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		if err == nil {
			return n == 1
		}
	}
}
