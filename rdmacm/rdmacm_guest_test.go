//go:build guest

package rdmacm_test

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"

	"ipoibd/internal/testing/rxetest"
	"ipoibd/rdmacm"
)

// Handshakes are tested through package kernelcm, in package contract.
func TestLifeCycle(t *testing.T) {
	rxetest.Run(t, "modprobe rdma_ucm")
	rxetest.NoLeaks(t, true)
	first, second := rxetest.Must(rdmacm.NewChannel()), rxetest.Must(rdmacm.NewChannel())
	listener, rival := rxetest.Must(first.NewID()), rxetest.Must(first.NewID())
	want := func(what string, err error, errno syscall.Errno) {
		t.Helper()
		if !errors.Is(err, errno) {
			t.Errorf("%s: got %v, want %v", what, err, errno)
		}
	}

	addr := netip.AddrPortFrom(rxetest.Addr, 4755)
	rxetest.OK(t, errors.Join(listener.SetTOS(32), listener.SetAckTimeout(16), listener.Bind(addr), listener.Listen(1)))
	if name, port := listener.Device(); name != rxetest.Device || port != 1 {
		t.Errorf("bound to %s:%d", name, port)
	}
	want("a second Bind", rival.Bind(addr), syscall.EADDRINUSE)
	want("Connect with no route", rival.Connect(rdmacm.Params{}), syscall.EINVAL)
	if event, pending, err := first.Next(); pending || err != nil {
		t.Errorf("a quiet channel reports %v, %v", event.Type, err)
	}

	rxetest.OK(t, rival.Migrate(second))
	rxetest.OK(t, first.Close())
	want("an ID after its channel", listener.Listen(1), syscall.EBADF)
	rxetest.OK(t, rival.Bind(addr))
	rxetest.OK(t, errors.Join(second.Close(), second.Close(), rival.Close(), listener.Close()))
	_, _, err := second.Next()
	want("a closed channel", err, syscall.EBADF)
}
