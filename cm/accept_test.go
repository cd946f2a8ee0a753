package cm

import (
	"io"
	"testing"

	"ipoibd/verbs"
)

// TUN steers a flow to the queue that last wrote its replies, and each move can reorder it.
func TestAFlowSettlesOnOneWorker(t *testing.T) {
	arrivesAt := func(workers int, senderQPN verbs.QPN, senderWorker int) int {
		r := newRig(t, io.Discard)
		r.cfg.Workers = workers
		r.boot("a")
		hello := ipoibdHello(senderQPN)
		hello.Worker = uint8(senderWorker)
		return r.qps[r.request(1, hello.Bytes())].worker
	}
	for ours := 1; ours <= 4; ours++ {
		for theirs := 1; theirs <= 4; theirs++ {
			roundTrip := func(worker int) int { return arrivesAt(ours, 0x14, arrivesAt(theirs, 0x11, worker)) }
			for worker := range ours {
				if settled := roundTrip(worker); roundTrip(settled) != settled {
					t.Errorf("with %d and %d workers, a flow from worker %d keeps moving", ours, theirs, worker)
				}
			}
		}
	}
}
