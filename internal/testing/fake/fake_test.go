package fake_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/config"
	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/testing/fake"
	"ipoibd/verbs"
)

// The behaviour that real verbs and librdmacm share is tested in package contract. Here is the rest.

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

type host struct {
	adapter *fake.Adapter
	dev     *fake.Device
	memory  hca.Memory
	cq      hca.CQ
	qp      hca.QP
}

func newHost(f *fake.Fabric, kind verbs.QPType) *host {
	h := &host{adapter: f.AddAdapter(fake.AdapterConfig{Personality: fake.RXE612, LockLimit: 1 << 20})}
	h.dev = h.adapter.Open()
	h.memory, h.cq = must(h.dev.Allocate(1<<20)), must(h.dev.CreateCQ(4, nil))
	h.qp = must(h.dev.CreateQP(hca.QPConfig{
		Type: kind, SendCQ: h.cq, RecvCQ: h.cq, Capacity: verbs.QPCapacity{SendDepth: 8, RecvDepth: 8, InlineBytes: 64},
	}))
	return h
}

// rnrWait is what the RNR timer of a pair stands for.
const rnrWait = 40 * time.Microsecond

func newPair(f *fake.Fabric, kind verbs.QPType) (a, b *host) {
	a, b = newHost(f, kind), newHost(f, kind)
	for h, peer := range map[*host]*host{a: b, b: a} {
		attr := verbs.QPAttr{
			Port: 1, Path: peer.adapter.Vector(), PathMTU: verbs.MTU1024, DestQPN: peer.qp.QPN(),
			AckTimeout: 10, RetryCount: 7, RNRRetry: 7, MinRNRTimer: 4,
		}
		for attr.State = verbs.StateInit; attr.State <= verbs.StateRTS; attr.State++ {
			must(0, h.qp.Modify(attr))
		}
	}
	return a, b
}

func (h *host) recv(from, to int) []verbs.Recv {
	return []verbs.Recv{{Buf: h.memory.Bytes()[from:to], LKey: h.memory.LKey()}}
}

func (h *host) send(from, to int) []verbs.Send {
	return []verbs.Send{{Buf: h.memory.Bytes()[from:to], LKey: h.memory.LKey(), Signaled: true}}
}

func (h *host) poll() int { return must(h.cq.Poll(make([]verbs.Completion, 8))) }

func TestMisuseIsAViolation(t *testing.T) {
	for want, misuse := range map[string]func(h *host){
		"posted twice": func(h *host) { must(h.qp.PostRecv(slices.Concat(h.recv(0, 100), h.recv(30, 130)))) },
		"outside registered memory": func(h *host) {
			_, _ = h.qp.PostRecv([]verbs.Recv{{Buf: make([]byte, 8), LKey: h.memory.LKey()}})
		},
		"from a posted receive buffer": func(h *host) { must(h.qp.PostRecv(h.recv(0, 100))); must(h.qp.PostSend(h.send(0, 100))) },
		"changed while it was posted":  func(h *host) { must(h.qp.PostSend(h.send(0, 100))); h.memory.Bytes()[99]++ },
		"use after destroy":            func(h *host) { _ = h.qp.Close(); _, _ = h.qp.PostSend(h.send(0, 1)) },
		"CQ freed before":              func(h *host) { _ = h.cq.Close() },
		"memory freed before":          func(h *host) { must(h.qp.PostRecv(h.recv(0, 100))); _ = h.memory.Close() },
		"leak":                         func(h *host) { _ = h.dev.Close() },
		"CQ overrun": func(h *host) {
			must(h.qp.PostRecv(make([]verbs.Recv, 5)))
			_ = h.qp.Modify(verbs.QPAttr{State: verbs.StateError})
		},
		"used after its release": func(h *host) { h.adapter.Watch(must(h.adapter.OpenRDMACM(config.Default(), &stats.Set{}))).Release(1) },
	} {
		f := fake.New(1)
		a, _ := newPair(f, verbs.RC)
		misuse(a)
		f.Advance(time.Millisecond)
		if err := f.Err(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("violations: %v; want %q", err, want)
		}
	}
}

func TestMulticastLoopsBackAndHoldsItsAH(t *testing.T) {
	f := fake.New(1)
	f.SetWire(fake.Wire{Duplicate: 1})
	a, b := newPair(f, verbs.UD)
	group := a.adapter.Vector()
	group.DGID = verbs.GID{0xff, 0x12}
	for _, h := range []*host{a, b} {
		must(0, h.qp.Attach(group.DGID, 0))
		must(h.qp.PostRecv(slices.Concat(h.recv(100, 201), h.recv(201, 302))))
	}
	ah := must(a.dev.CreateAH(group))
	must(a.qp.PostSendTo(ah, verbs.MulticastQPN, 0, a.send(0, 10)))
	f.Advance(time.Millisecond)
	if f.Err() != nil || ah.Close() == nil || f.Err() == nil {
		t.Errorf("an AH in use was freed; violations: %v", f.Err())
	}
	if sender, other := a.poll(), b.poll(); sender != 3 || other != 2 {
		t.Errorf("%d completions at the sender and %d at the other member, want 3 and 2", sender, other)
	}
}

func TestLossDelaysTheSameForTheSameSeed(t *testing.T) {
	took := func(seed uint64) time.Duration {
		f := fake.New(seed)
		f.SetWire(fake.Wire{Delay: time.Microsecond, Jitter: time.Microsecond, Loss: 0.1})
		a, b := newPair(f, verbs.RC)
		start := f.Now()
		for range 100 {
			must(b.qp.PostRecv(b.recv(0, 5000)))
			must(a.qp.PostSend(a.send(0, 5000)))
			for a.poll() == 0 {
				f.Step(f.Now().Add(time.Second))
			}
			if n := b.poll(); n != 1 {
				t.Fatalf("a message arrived %d times", n)
			}
		}
		return f.Now().Sub(start)
	}
	if first, again, other := took(1), took(1), took(2); first != again || first == other || first < 10*time.Millisecond {
		t.Errorf("seed 1 took %v and %v, seed 2 %v", first, again, other)
	}
}

func TestFailures(t *testing.T) {
	h := newHost(fake.New(1), verbs.RC)
	if _, err := h.dev.Allocate(1); !errors.Is(err, unix.ENOMEM) {
		t.Errorf("beyond the lock limit: %v", err)
	}
	h.adapter.Fail(fake.CallArm, 2)
	if a, b, c := h.cq.Arm(), h.cq.Arm(), h.cq.Arm(); a != nil || !errors.Is(b, fake.ErrInjected) || c != nil {
		t.Errorf("three calls gave %v, %v, %v", a, b, c)
	}
	h.adapter.Fatal()
	if event, _, _ := h.dev.NextEvent(); event.Type != verbs.EventDeviceFatal || h.cq.Arm() == nil {
		t.Errorf("the device works after %+v", event)
	}
}

func TestImmediateFabricDoesNotAllocate(t *testing.T) {
	f := fake.NewImmediate()
	a, b := newPair(f, verbs.RC)
	sends := append(a.send(0, 65536), verbs.Send{Buf: make([]byte, 64), Inline: true, Signaled: true})
	recvs := slices.Concat(b.recv(0, 65536), b.recv(65536, 66000))
	completions := make([]verbs.Completion, 4)
	allocations := testing.AllocsPerRun(100, func() {
		must(a.qp.PostSend(sends))
		must(b.qp.PostRecv(recvs))
		if must(a.cq.Poll(completions))+must(b.cq.Poll(completions)) != 4 {
			t.Fatal("a completion is missing")
		}
	})
	if allocations != 0 || f.Err() != nil {
		t.Errorf("%v allocations, violations: %v", allocations, f.Err())
	}
}
