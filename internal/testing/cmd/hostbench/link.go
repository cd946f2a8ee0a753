package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"time"

	"github.com/vishvananda/netns"

	"ipoibd/tun"
)

const (
	farNamespace = "far"
	chunkSize    = 128 << 10 // as iperf3 writes
	dialTimeout  = 5 * time.Second
)

var addresses = [2]netip.Addr{netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.2")}

// link is two interfaces with nothing between them. The second is in a namespace of its own,
// with a listener.
type link struct {
	devices  []*tun.Device
	listener net.Listener
}

func openLink(mtu int) (*link, error) {
	l := &link{}
	listening := make(chan error)
	go func() { listening <- l.listenFar() }()
	if err := <-listening; err != nil {
		return nil, err
	}
	for i, namespace := range []string{"", farNamespace} {
		device, err := tun.Open(tun.Config{Name: "ipoib0", Netns: namespace, Queues: 1, Offload: true, UDPOffload: true})
		if err == nil {
			l.devices = append(l.devices, device)
			settings := tun.Settings{MTU: mtu, Addresses: []netip.Prefix{netip.PrefixFrom(addresses[i], 24)}}
			err = errors.Join(device.SetCarrier(true), device.Apply(settings))
		}
		if err != nil {
			l.close()
			return nil, err
		}
	}
	return l, nil
}

// listenFar leaves its thread locked in the new namespace, so call it in a goroutine of its own.
func (l *link) listenFar() error {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		return err
	}
	defer home.Close()
	far, err := netns.NewNamed(farNamespace)
	if err != nil {
		return fmt.Errorf("making a network namespace: %w", err)
	}
	defer far.Close()
	l.listener, err = net.Listen("tcp4", ":0")
	return errors.Join(err, netns.Set(home))
}

func (l *link) close() {
	_ = l.listener.Close()
	for _, device := range l.devices {
		_ = device.Close()
	}
}

func (l *link) queue(end int) *tun.Queue { return l.devices[end].Queues()[0] }

// carrier moves packets between the two interfaces until it is stopped.
type carrier func(*link) (stop func() error, err error)

// carriedBy returns how to sample a stream over a carrier.
func (l *link) carriedBy(start carrier) func() (reading, error) {
	return func() (reading, error) {
		stop, err := start(l)
		if err != nil {
			return reading{}, err
		}
		r, err := l.stream()
		return r, errors.Join(err, stop())
	}
}

// stream measures what the far end of a new connection receives.
func (l *link) stream() (reading, error) {
	_, port, _ := net.SplitHostPort(l.listener.Addr().String())
	sender, err := net.DialTimeout("tcp4", net.JoinHostPort(addresses[1].String(), port), dialTimeout)
	if err != nil {
		return reading{}, err
	}
	defer abort(sender)
	receiver, err := l.listener.Accept()
	if err != nil {
		return reading{}, err
	}
	defer abort(receiver)

	go func() {
		for chunk := make([]byte, chunkSize); ; {
			if _, err := sender.Write(chunk); err != nil {
				return // the receiver reports a failure
			}
		}
	}()
	return measure(func(d time.Duration) (int, error) { return receive(receiver, d) })
}

func receive(conn net.Conn, length time.Duration) (total int, err error) {
	chunk := make([]byte, chunkSize)
	for err = conn.SetReadDeadline(time.Now().Add(length)); err == nil; {
		var n int
		n, err = conn.Read(chunk)
		total += n
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return 0, err
	}
	return total, nil
}

// abort closes a connection and discards what is unsent, which would spill into the next sample.
func abort(conn net.Conn) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}
