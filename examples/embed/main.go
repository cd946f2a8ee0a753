// Command embed shows how another module uses ipoibd's packages. It makes two nodes on one RDMA
// port, sends a packet from one to the other, and prints what Prometheus would see of that.
//
//	go run . -device rxe0 -gid 192.0.2.1
//
// Package datapath moves the packets, package cm decides when to connect, and package metrics serves
// the counters. node.go joins the three, as any program that embeds them must. The other files stand in
// for the network's connection manager and for a TUN device, so that the example needs only one host.
package main

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/netip"
	"slices"
	"time"

	"ipoibd/verbs"
)

// patience bounds each wait.
const patience = 20 * time.Second

// place is where the nodes run.
type place struct {
	device string
	port   uint8
	gid    netip.Addr
}

func main() {
	at := place{port: 1}
	flag.StringVar(&at.device, "device", "rxe0", "the RDMA `device`, whose first port is used")
	flag.TextVar(&at.gid, "gid", netip.Addr{}, "a `GID` of that port; on RoCE, an address of its network interface")
	flag.Parse()
	log.SetFlags(0)
	if err := run(at); err != nil {
		log.Fatal(err)
	}
}

func run(at place) (err error) {
	addrA, addrB := netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.2")
	signalsA, signalsB := newSignallers()
	wake := make(chan struct{}, 1)
	a, err := openNode(at, addrB, signalsA, wake)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, a.close()) }()
	b, err := openNode(at, addrA, signalsB, wake)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.close()) }()

	// The first packet waits while a's worker asks for a connection and its Manager dials.
	sent := ipv4Packet(addrA, addrB, 60000)
	if err := a.queue.inject(sent); err != nil {
		return err
	}
	var received []byte
	if err := stepUntil(wake, func() bool { received = b.queue.delivered(); return received != nil }, a, b); err != nil {
		return err
	}
	if !bytes.Equal(received, sent) {
		return errors.New("the packet arrived damaged")
	}
	fmt.Printf("%d bytes went from %v to %v\n", len(received), addrA, addrB)

	page, err := scrape(&b.report)
	if err != nil {
		return err
	}
	for line := range bytes.Lines(page) {
		if bytes.HasPrefix(line, []byte("ipoibd_packets_total")) || bytes.HasPrefix(line, []byte("ipoibd_peer_state")) {
			fmt.Printf("%s", line)
		}
	}

	a.conns.Shutdown(time.Now())
	b.conns.Shutdown(time.Now())
	return stepUntil(wake, func() bool { return a.conns.Len()+b.conns.Len() == 0 }, a, b)
}

// stepUntil is the control goroutine. For brevity it looks often, where a real program would sleep
// until a worker wakes it, the device's EventFD turns readable, or the time that Tick returned.
func stepUntil(wake <-chan struct{}, done func() bool, nodes ...*node) error {
	for timeout := time.After(patience); ; {
		for _, n := range nodes {
			if err := n.step(time.Now()); err != nil {
				return err
			}
		}
		if done() {
			return nil
		}
		select {
		case <-wake:
		case <-time.After(10 * time.Millisecond):
		case <-timeout:
			return fmt.Errorf("not done after %v: check that the port can reach its own -gid", patience)
		}
	}
}

// findGID returns the row of the port's table that holds the GID, leaving out RoCE v1.
func (at place) findGID(dev *verbs.Device) (verbs.GIDEntry, error) {
	gids, err := dev.GIDs(at.port)
	if err != nil {
		return verbs.GIDEntry{}, err
	}
	i := slices.IndexFunc(gids, func(g verbs.GIDEntry) bool { return g.GID.Addr() == at.gid && (g.RoCEv2 || g.Ifindex == 0) })
	if i < 0 {
		return verbs.GIDEntry{}, fmt.Errorf("give -gid one of the GIDs that `ibv_devinfo -v -d %s` lists", at.device)
	}
	return gids[i], nil
}
