//go:build guest

package verbs_test

import (
	"bytes"
	"errors"
	"strings"
	"syscall"
	"testing"
	"time"

	"ipoibd/internal/testing/rxetest"
	"ipoibd/verbs"
)

func TestConnectedTraffic(t *testing.T) {
	for _, mode := range []string{"ring", "srq"} {
		t.Run(mode, func(t *testing.T) {
			const count = 200
			r := newRig(t)
			var srq *verbs.SRQ
			if mode == "srq" {
				srq = must(r.dev.CreateSRQ(depth))
			}
			sender, receiver := r.connect(srq)
			post := receiver.PostRecv
			if srq != nil {
				post = srq.PostRecv
			}
			message := func(i int) []byte { return bytes.Repeat([]byte{byte(i)}, i*10) }
			sends := make([]verbs.Send, count)
			for i := range sends {
				sends[i] = verbs.Send{ID: verbs.WRID(i), Buf: message(i), Inline: true, Signaled: i == count-1}
				if len(sends[i].Buf) > 64 {
					sends[i].Buf = append(r.slot(depth + i)[:0], sends[i].Buf...)
					sends[i].Inline, sends[i].LKey = false, r.memory.LKey()
				}
			}
			if recvs, sent := must(post(r.recvs(count))), must(sender.PostSend(sends)); recvs != count || sent != count {
				t.Fatalf("posted %d receives and %d sends, want %d", recvs, sent, count)
			}
			for i, c := range r.await(r.recvCQ, count) {
				if c.Status != verbs.StatusSuccess || c.ID != verbs.WRID(i) || c.QPN != receiver.QPN() || !bytes.Equal(r.slot(i)[:c.Len], message(i)) {
					t.Fatalf("message %d: %+v", i, c)
				}
			}
			if c := r.await(r.sendCQ, 1)[0]; c.ID != count-1 || c.Status != verbs.StatusSuccess {
				t.Errorf("only the last send should complete: %+v", c)
			}
		})
	}
}

func TestDatagram(t *testing.T) {
	r := newRig(t)
	a, b := r.qp(verbs.UD, r.sendCQ, nil), r.qp(verbs.UD, r.sendCQ, nil)
	r.start(a, 0)
	r.start(b, 0)
	must(b.PostRecv(r.recvs(1)))
	hello := []verbs.Send{{Buf: []byte("hello"), Inline: true, Signaled: true}}
	if _, err := a.PostSend(hello); !errors.Is(err, syscall.EINVAL) {
		t.Errorf("a datagram with no destination: %v", err)
	}
	must(a.PostSendTo(must(r.dev.CreateAH(r.self)), b.QPN(), qkey, hello))
	c := r.await(r.recvCQ, 1)[0]
	if !c.HasGRH || c.SourceQPN != a.QPN() || string(r.slot(0)[verbs.GRHLen:c.Len]) != "hello" {
		t.Errorf("got %+v", c)
	}

	left, kept := verbs.GID{0xff, 0x12, 15: 1}, verbs.GID{0xff, 0x12, 15: 2}
	ok(t, errors.Join(b.Attach(left, 0), b.Attach(kept, 0), b.Detach(left, 0)))
	ok(t, b.Close()) // which the kernel refuses while a group is attached
}

func TestFullQueueTakesThePrefix(t *testing.T) {
	r := newRig(t)
	qp := must(r.dev.CreateQP(verbs.QPConfig{
		Type: verbs.RC, SendCQ: r.sendCQ, RecvCQ: r.recvCQ, Capacity: verbs.QPCapacity{SendDepth: 1, RecvDepth: 100},
	}))
	ok(t, qp.Modify(verbs.QPAttr{State: verbs.StateInit, Port: 1}))
	n, err := qp.PostRecv(r.recvs(depth))
	if n < qp.Capacity().RecvDepth || n < 100 || !errors.Is(err, syscall.ENOMEM) {
		t.Fatalf("posted %d to a queue of %d: %v", n, qp.Capacity().RecvDepth, err)
	}
	ok(t, qp.Modify(verbs.QPAttr{State: verbs.StateError}))
	if last := r.await(r.recvCQ, n)[n-1]; last.Status != verbs.StatusFlushed || int(last.ID) != n-1 {
		t.Errorf("the last of %d flushed receives: %+v", n, last)
	}
}

// The rounds also outnumber a batch of acknowledgements, and leave some for Close to flush.
func TestHotPathDoesNotAllocate(t *testing.T) {
	r := newRig(t)
	srq := must(r.dev.CreateSRQ(depth))
	sender, _ := r.connect(srq)
	ud, ah := r.qp(verbs.UD, r.sendCQ, nil), must(r.dev.CreateAH(r.self))
	r.start(ud, 0)
	recvs := r.recvs(1)
	await := func(cq *verbs.CQ, n int) {
		var done [1]verbs.Completion
		for deadline := time.Now().Add(rxetest.Patience); n > 0; n -= must(cq.Poll(done[:])) {
			if time.Now().After(deadline) || done[0].Status != verbs.StatusSuccess {
				t.Fatalf("no completion, or %v", done[0].Status)
			}
		}
	}
	allocations := testing.AllocsPerRun(300, func() {
		payload := [8]byte{1}
		sends := [1]verbs.Send{{Buf: payload[:], Inline: true, Signaled: true}}
		if must(r.channel.Take()) != nil {
			t.Fatal("a notification without Arm")
		}
		ok(t, r.recvCQ.Arm())
		must(srq.PostRecv(recvs))
		must(ud.PostRecv(recvs))
		must(sender.PostSend(sends[:]))
		must(ud.PostSendTo(ah, ud.QPN(), qkey, sends[:]))
		await(r.sendCQ, 2)
		await(r.recvCQ, 2)
		if must(r.channel.Take()) != r.recvCQ {
			t.Fatal("no notification after Arm")
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations in each round", allocations)
	}
}

func TestDrain(t *testing.T) {
	const marker = 99
	r := newRig(t)
	_, receiver := r.connect(must(r.dev.CreateSRQ(depth)))
	ok(t, r.recvCQ.Arm())
	ok(t, receiver.Modify(verbs.QPAttr{State: verbs.StateError}))
	if !strings.HasPrefix(rxetest.Run(t, "uname -r"), "6.1.") { // which never raises it
		rxetest.Readable(r.dev.EventFD(), rxetest.Patience)
		event, _, err := r.dev.NextEvent()
		if want := (verbs.Event{Type: verbs.EventLastWQEReached, QPN: receiver.QPN()}); event != want {
			t.Errorf("got %+v, %v; want %+v", event, err, want)
		}
	}
	must(receiver.PostSend([]verbs.Send{{ID: marker, Signaled: true}}))
	if !rxetest.Readable(r.channel.FD(), rxetest.Patience) {
		t.Error("the channel did not wake")
	}
	if c := r.await(r.recvCQ, 1)[0]; c.ID != marker || c.Status != verbs.StatusFlushed || c.QPN != receiver.QPN() {
		t.Errorf("marker: %+v", c)
	}
}
