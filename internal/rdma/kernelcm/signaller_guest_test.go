//go:build guest

package kernelcm_test

import (
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/kernelcm"
	"ipoibd/internal/rdma/port"
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/testing/rxetest"
	"ipoibd/verbs"
)

// This comes first, so that librdmacm's first call in the process finds no device.
func TestDeviceComesAndGoes(t *testing.T) {
	const add, remove = "rdma link add rxe0 type rxe netdev eth0", "rdma link delete rxe0"
	rxetest.Run(t, "modprobe rdma_ucm && "+remove)
	_, _, openErr := port.Open(port.Options{RDMACM: true})
	_, listenErr := kernelcm.Listen(kernelcm.Options{Listen: netip.AddrPortFrom(netip.Addr{}, 4001)})
	if !errors.Is(openErr, hca.ErrAbsent) || !errors.Is(listenErr, hca.ErrAbsent) {
		t.Errorf("with no device: %v; %v", openErr, listenErr)
	}

	for _, inUse := range []bool{true, false, true} {
		rxetest.Run(t, add)
		a, b := newNode(t, rxetest.Addr, 4001), newNode(t, netip.Addr{}, 4002)
		connect(t, a, b, rxetest.Addr)
		if !inUse {
			a.stop()
			b.stop()
		}
		removed := make(chan error)
		go func() {
			_, err := rxetest.Try(remove)
			removed <- err
		}()
		for _, n := range []*node{a, b} {
			rxetest.Eventually(t, func() error {
				if _, _, err := n.Poll(time.Now(), true); err == nil {
					return errors.New("the signaller outlives its device")
				}
				return nil
			})
			n.stop()
		}
		ok(t, <-removed)
	}
	rxetest.Run(t, add)
}

// connect makes a connection and sends one message over it.
func connect(t *testing.T, a, b *node, addr netip.Addr) (active, passive signalling.ID) {
	t.Helper()
	active, sender := a.dial(addr, 4002)
	request := b.expect(signalling.Requested)
	if request.From.Addr() != addr || !request.SRQ || unpadded(request.PrivateData) != "req" {
		t.Errorf("request: %+v", request)
	}
	receiver, memory := b.accept(request.ID), must(b.dev.Allocate(4096))
	must(receiver.PostRecv([]verbs.Recv{{Buf: memory.Bytes(), LKey: memory.LKey()}}))
	if reply := a.expect(signalling.Replied); reply.ID != active || reply.SRQ || unpadded(reply.PrivateData) != "rep" {
		t.Errorf("reply: %+v", reply)
	}
	rtr, rts := must(a.QPAttr(active, verbs.StateRTR)), must(a.QPAttr(active, verbs.StateRTS))
	if rtr.Path.TrafficClass != 26<<2 || rts.AckTimeout != 18 || rts.RetryCount != 6 || rts.RNRRetry != 4 {
		t.Errorf("RTR %+v, RTS %+v", rtr, rts)
	}
	a.start(active, sender)
	ok(t, a.Establish(active))
	b.expect(signalling.Established)

	must(sender.PostSend([]verbs.Send{{Buf: []byte("data"), Inline: true}}))
	rxetest.Eventually(t, func() error {
		var done [1]verbs.Completion
		if must(b.cq.Poll(done[:])); string(memory.Bytes()[:done[0].Len]) != "data" {
			return errors.New("the message did not arrive")
		}
		return nil
	})
	return active, request.ID
}

func TestHandshakeAndDisconnect(t *testing.T) {
	for _, family := range []string{"ipv4", "link-local"} {
		t.Run(family, func(t *testing.T) {
			a, b := pair(t)
			addr := rxetest.Addr
			if family == "link-local" {
				addr = b.binding.GID.GID.Addr()
			}
			active, passive := connect(t, a, b, addr)
			dreps := kernelSent(t, "drep")
			ok(t, a.Disconnect(active))
			b.expect(signalling.Disconnected)
			ok(t, errors.Join(b.Disconnect(passive), b.Disconnect(passive)))
			a.expect(signalling.Disconnected)
			ok(t, a.Disconnect(active))
			a.quiet(true)
			b.quiet(true)
			a.Release(active)
			b.Release(passive)
			if got := a.counted() + " | " + b.counted(); got != ">req <rep >rtu >dreq <drep | <req >rep <rtu <dreq >drep" {
				t.Errorf("counted %s", got)
			}
			if got := kernelSent(t, "drep") - dreps; got != 1 {
				t.Errorf("the kernel sent %d DREPs", got)
			}
		})
	}
}

func TestDataEstablishesWithoutRTU(t *testing.T) {
	a, b := pair(t)
	active, _ := a.dial(rxetest.Addr, 4002)
	passive := b.expect(signalling.Requested).ID
	b.accept(passive)
	a.expect(signalling.Replied)
	ok(t, errors.Join(b.NotifyData(passive), a.Establish(active), b.NotifyData(passive)))
	b.quiet(true)
	b.Release(passive)
	a.expect(signalling.Disconnected)
}

func TestRejects(t *testing.T) {
	a, b := pair(t)
	a.dial(rxetest.Addr, 4002)
	ok(t, b.Reject(b.expect(signalling.Requested).ID, []byte("limit")))
	if event := a.expect(signalling.Rejected); event.Reason != signalling.RejectConsumer || unpadded(event.PrivateData) != "limit" {
		t.Errorf("got %+v", event)
	}
	a.dial(rxetest.Addr, 4003)
	if event := a.expect(signalling.Rejected); event.Reason != signalling.RejectNoListener {
		t.Errorf("got %+v", event)
	}
}

func TestRequestsWaitWithoutREJ(t *testing.T) {
	a, b := pair(t)
	rejects := kernelSent(t, "rej")
	a.dial(rxetest.Addr, 4002)
	if !rxetest.Readable(b.FDs()[1], rxetest.Patience) {
		t.Fatal("the request woke nobody")
	}
	b.quiet(false)
	first := b.expect(signalling.Requested)
	b.Abandon(first.ID)
	if b.Deadline().IsZero() {
		t.Error("no deadline for the abandoned request")
	}
	b.quiet(false)
	a.quiet(true)
	again := b.expect(signalling.Requested)
	if again.ID == first.ID || unpadded(again.PrivateData) != "req" {
		t.Errorf("offered again as %+v", again)
	}
	b.accept(again.ID)
	a.expect(signalling.Replied)
	if got := kernelSent(t, "rej") - rejects; got != 0 {
		t.Errorf("the kernel sent %d REJs", got)
	}
}

func TestRequestsThatWereGivenUpAreNotOffered(t *testing.T) {
	a, b := pair(t)
	abandoned, _ := a.dial(rxetest.Addr, 4002)
	b.Abandon(b.expect(signalling.Requested).ID)
	unread, _ := a.dial(rxetest.Addr, 4002)
	rxetest.Readable(b.FDs()[1], rxetest.Patience)
	a.Release(abandoned)
	a.Release(unread)
	b.quiet(false)
	b.quiet(true)
	if !b.Deadline().IsZero() {
		t.Error("a request is still held")
	}
}

func TestListeners(t *testing.T) {
	a, b := pair(t)
	b.dial(a.binding.GID.GID.Addr(), 4001) // discovery adds the GID to --listen
	a.expect(signalling.Requested)
	for listen, want := range map[string]error{
		"192.0.2.1:4001": syscall.EADDRINUSE, "[::]:4001": syscall.EADDRINUSE,
		"192.0.2.1:4002": syscall.EADDRINUSE, "[::]:4002": syscall.EADDRINUSE,
		"192.0.2.99:4003": hca.ErrAbsent,
	} {
		a.opts.Listen = netip.MustParseAddrPort(listen)
		if _, err := kernelcm.Listen(a.opts); !errors.Is(err, want) {
			t.Errorf("listening on %s: got %v, want %v", listen, err, want)
		}
	}
}

func TestFailedDialsReadAsWords(t *testing.T) {
	rxetest.Run(t, "ip link add other type veth peer name far && ip address add 203.0.113.1/24 dev other && "+
		"ip link set far up && ip link set other up && rdma link add rxe1 type rxe netdev other")
	t.Cleanup(func() { rxetest.Run(t, "rdma link delete rxe1 && ip link delete other") })
	_, b := pair(t)
	for addr, want := range map[string]string{
		"192.0.2.99:4755":  "does not answer ARP",
		"[2001:db8::1]:47": "no route",
		"203.0.113.1:4755": "leaves through rxe1:1",
	} {
		_, err := b.Resolve(signalling.Target{Underlay: netip.MustParseAddrPort(addr)})
		if err == nil {
			err = b.expect(signalling.Failed).Err
		}
		if !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %q, want %q", addr, err, want)
		}
	}

	other := openNode(t, port.Options{Device: "rxe1"}, 4003)
	b.dial(rxetest.Addr, 4003) // arrives on rxe0
	other.quiet(true)
	b.expect(signalling.Rejected)
}
