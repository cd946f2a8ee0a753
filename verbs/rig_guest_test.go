//go:build guest

package verbs_test

import (
	"fmt"
	"slices"
	"testing"

	"ipoibd/internal/testing/rxetest"
	"ipoibd/verbs"
)

const (
	depth    = 256 // several chains of requests
	slotSize = 2048
	qkey     = 0x0b1b
)

var ok = rxetest.OK

func must[T any](value T, err error) T { return rxetest.Must(value, err) }

// rig is an open device that talks to itself. Closing the device is its only clean-up.
type rig struct {
	*testing.T
	dev            *verbs.Device
	memory         *verbs.Memory
	channel        *verbs.Channel
	sendCQ, recvCQ *verbs.CQ
	self           verbs.AddressVector
}

func newRig(t *testing.T) *rig {
	rxetest.NoLeaks(t, false)
	r := &rig{T: t, dev: must(verbs.Open(rxetest.Device))}
	t.Cleanup(func() { ok(t, r.dev.Close()) })
	r.memory = must(r.dev.Allocate(2 * depth * slotSize))
	r.channel = must(r.dev.CreateChannel())
	r.sendCQ = must(r.dev.CreateCQ(2*depth, nil))
	r.recvCQ = must(r.dev.CreateCQ(2*depth, r.channel))
	gids := must(r.dev.GIDs(1))
	gid := gids[slices.IndexFunc(gids, func(g verbs.GIDEntry) bool { return g.GID.Addr() == rxetest.Addr })]
	r.self = verbs.AddressVector{Port: 1, Global: true, DGID: gid.GID, GIDIndex: gid.Index, HopLimit: 1}
	return r
}

func (r *rig) slot(i int) []byte { return r.memory.Bytes()[i*slotSize:][:slotSize] }

// recvs offers the first n slots.
func (r *rig) recvs(n int) []verbs.Recv {
	recvs := make([]verbs.Recv, n)
	for i := range recvs {
		recvs[i] = verbs.Recv{ID: verbs.WRID(i), Buf: r.slot(i), LKey: r.memory.LKey()}
	}
	return recvs
}

func (r *rig) qp(typ verbs.QPType, sendCQ *verbs.CQ, srq *verbs.SRQ) *verbs.QP {
	return must(r.dev.CreateQP(verbs.QPConfig{
		Type: typ, SendCQ: sendCQ, RecvCQ: r.recvCQ, SRQ: srq,
		Capacity: verbs.QPCapacity{SendDepth: depth, RecvDepth: depth, InlineBytes: 64},
	}))
}

func (r *rig) start(qp *verbs.QP, peer verbs.QPN) {
	r.Helper()
	for _, state := range []verbs.QPState{verbs.StateInit, verbs.StateRTR, verbs.StateRTS} {
		ok(r, qp.Modify(verbs.QPAttr{
			State: state, Port: 1, QKey: qkey, Path: r.self, PathMTU: verbs.MTU1024, DestQPN: peer,
			RecvPSN: 7, SendPSN: 7, MinRNRTimer: 12, AckTimeout: 18, RetryCount: 7, RNRRetry: 7,
		}))
	}
}

// connect returns a connected pair. Everything of the receiver completes on recvCQ.
func (r *rig) connect(srq *verbs.SRQ) (sender, receiver *verbs.QP) {
	sender, receiver = r.qp(verbs.RC, r.sendCQ, nil), r.qp(verbs.RC, r.recvCQ, srq)
	r.start(sender, receiver.QPN())
	r.start(receiver, sender.QPN())
	return sender, receiver
}

func (r *rig) await(cq *verbs.CQ, n int) []verbs.Completion {
	r.Helper()
	done, got := make([]verbs.Completion, n), 0
	rxetest.Eventually(r, func() error {
		if got += must(cq.Poll(done[got:])); got < n {
			return fmt.Errorf("%d of %d completions", got, n)
		}
		return nil
	})
	return done
}
