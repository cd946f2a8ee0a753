package tun

import (
	"errors"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"ipoibd/internal/host"
)

// watcher turns the kernel's news into a signal to look again. It builds no picture of its
// own, because news can be lost and the kernel removes IPv4 routes without any.
type watcher struct {
	socket  *os.File
	index   *atomic.Int32
	known   atomic.Pointer[[]host.Route] // as last observed; nil while that is being done
	changes chan struct{}
	done    chan struct{}
}

// Changes gets a value after the interface's state, addresses, routes or forwarding may have changed.
// Many changes may share one value; Observe tells what they came to.
func (d *Device) Changes() <-chan struct{} { return d.watch.changes }

// openWatcher returns a watcher whose run has to be started before its close. The socket is
// our own: the library's subscriptions end at an overflow, and its sockets allocate 64 KiB for each read.
func openWatcher(index *atomic.Int32) (*watcher, error) {
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR |
		unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE | 1<<(unix.RTNLGRP_NEXTHOP-1) |
		1<<(unix.RTNLGRP_IPV6_NETCONF-1)
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		closeFD(&fd)
		return nil, err
	}
	return &watcher{
		socket:  os.NewFile(uintptr(fd), "netlink"),
		index:   index,
		changes: make(chan struct{}, 1),
		done:    make(chan struct{}),
	}, nil
}

func (w *watcher) run() {
	defer close(w.done)
	buffer := make([]byte, 32<<10)
	for w.take(buffer) {
		continue
	}
}

// take waits for news and signals it if need be. It returns false once the socket is closed.
func (w *watcher) take(buffer []byte) bool {
	n, err := w.socket.Read(buffer)
	switch {
	case errors.Is(err, os.ErrClosed):
		return false
	case err != nil: // an overflow, and what was lost may have been about us
		w.drain()
	case len(w.changes) > 0 || !w.concernsUs(buffer[:n]):
		return true
	}
	select {
	case w.changes <- struct{}{}:
	default:
	}
	return true
}

// drain discards the backlog. Until that is gone the kernel drops news without another
// error, so a look at the interface any sooner could miss a change for good.
func (w *watcher) drain() {
	socket, err := w.socket.SyscallConn()
	if err != nil {
		return
	}
	_ = socket.Control(func(fd uintptr) { // it fails only once closed
		var start [1]byte // a short read takes the whole datagram
		for {
			if _, err := unix.Read(int(fd), start[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
				return
			}
		}
	})
}

func (w *watcher) concernsUs(datagram []byte) bool {
	messages, err := syscall.ParseNetlinkMessage(datagram)
	return err != nil || slices.ContainsFunc(messages, func(m syscall.NetlinkMessage) bool {
		switch m.Header.Type {
		case unix.RTM_NEWLINK, unix.RTM_DELLINK:
			return nl.DeserializeIfInfomsg(m.Data).Index == w.index.Load()
		case unix.RTM_NEWADDR:
			return int32(nl.DeserializeIfAddrmsg(m.Data).Index) == w.index.Load()
		case unix.RTM_NEWNETCONF, unix.RTM_DELNETCONF:
			return int32(number(attributes(m.Data, sizeofNetconfmsg)[attrNetconfIndex])) == w.index.Load()
		case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
			r, ok := parseRoute(m.Data)
			if _, ours := r.hopBy(w.index.Load()); ours || r.nexthopID != 0 && len(r.hops) == 0 {
				return true
			}
			// A route that replaces one of ours is announced only under its own interface.
			return m.Header.Flags&unix.NLM_F_REPLACE != 0 && (!ok || w.mayHaveRoute(r.destination))
		default: // nexthop objects, and the loss of any address: our routes may have used it
			return true
		}
	})
}

func (w *watcher) mayHaveRoute(destination netip.Prefix) bool {
	known := w.known.Load()
	if known == nil {
		return true
	}
	_, found := slices.BinarySearchFunc(*known, destination, func(r host.Route, p netip.Prefix) int {
		return r.Destination.Compare(p)
	})
	return found
}

func (w *watcher) close() {
	_ = w.socket.Close()
	<-w.done
}
