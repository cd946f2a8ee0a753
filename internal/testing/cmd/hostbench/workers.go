package main

import (
	"errors"
	"fmt"
	"net/netip"

	"ipoibd/datapath"
	"ipoibd/internal/config"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/testing/fake"
	"ipoibd/internal/wire"
)

const allFeatures = ^wire.Features(0)

// node is a datapath with the daemon's defaults, and one peer.
type node struct {
	adapter *adapter
	path    *datapath.Path
	peer    *datapath.Peer
}

// newNode takes from cfg the queues and whatever else is not a default.
func newNode(cfg datapath.Config, peer netip.Addr) (*node, error) {
	defaults, card := config.Default(), fake.NewImmediate().AddAdapter(fake.AdapterConfig{})
	n := &node{adapter: &adapter{Device: card.Open()}}
	cfg.Device, cfg.Binding, cfg.Stats, cfg.Wake = n.adapter, card.Binding(), &stats.Set{}, func() {}
	cfg.MaxConnections, cfg.StallTimeout, cfg.ForceRings = defaults.MaxConnections, defaults.StallTimeout, *rings
	cfg.Join = defaults.Offload
	var err error
	if n.path, err = datapath.New(cfg); err != nil {
		return nil, errors.Join(err, n.adapter.Close())
	}
	n.peer = n.path.NewPeer(0, false)
	n.path.SetHop(peer, n.peer, nil)
	return n, nil
}

// connect joins a worker of n to the like one of to.
func (n *node) connect(to *node, worker int) error {
	out, err := n.path.NewConn(0, n.peer, worker, false)
	if err != nil {
		return err
	}
	in, err := to.path.NewConn(0, to.peer, worker, true)
	if err != nil {
		return err
	}
	n.adapter.qps[out.QPN()].join(to.adapter.qps[in.QPN()])
	in.Start(wire.Terms{MTU: *mtu, Features: allFeatures})
	out.Start(wire.Terms{MTU: *mtu, Features: allFeatures})
	return nil
}

// closeNodes also reports what would make a sample worthless.
func closeNodes(nodes ...*node) (err error) {
	for _, n := range nodes {
		for _, ev := range n.path.Events() {
			switch ev.Type {
			case datapath.Broken, datapath.Fatal, datapath.Stalled:
				err = errors.Join(err, fmt.Errorf("a worker or its connection failed: %w", ev.Err))
			}
		}
	}
	for _, n := range nodes {
		n.adapter.unplug()
	}
	for _, n := range nodes {
		err = errors.Join(err, n.path.Close(), n.adapter.Close())
	}
	return err
}

// workers returns a carrier with a worker on each interface, and a connection each way.
func workers(budget datapath.Budget) carrier {
	return func(l *link) (stop func() error, err error) {
		var nodes []*node
		stop = func() error { return closeNodes(nodes...) }
		for end := range 2 {
			n, err := newNode(datapath.Config{Queues: []datapath.Queue{l.queue(end)}, Budget: budget, SplitWorkers: *split}, addresses[1-end])
			if err != nil {
				return nil, errors.Join(err, stop())
			}
			nodes = append(nodes, n)
		}
		if err := errors.Join(nodes[0].connect(nodes[1], 0), nodes[1].connect(nodes[0], 0)); err != nil {
			return nil, errors.Join(err, stop())
		}
		for _, n := range nodes {
			n.path.Start()
		}
		return stop, nil
	}
}
