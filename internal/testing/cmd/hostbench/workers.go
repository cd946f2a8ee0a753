package main

import (
	"errors"
	"fmt"

	"ipoibd/datapath"
	"ipoibd/internal/config"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/testing/fake"
	"ipoibd/internal/wire"
	"ipoibd/verbs"
)

// node is the datapath of one end, with the daemon's defaults.
type node struct {
	adapter *fake.Adapter
	device  *fake.Device
	path    *datapath.Path
	peer    *datapath.Peer
}

// startWorkers runs a worker on each interface, with a connection each way.
func startWorkers(l *link) (stop func() error, err error) {
	fabric := fake.NewImmediate()
	var nodes []*node
	stop = func() (err error) {
		for _, n := range nodes {
			err = errors.Join(err, n.failure())
		}
		for _, n := range nodes {
			err = errors.Join(err, n.path.Close(), n.device.Close())
		}
		return errors.Join(err, fabric.Err())
	}
	for end := range 2 {
		n, err := newNode(fabric, l.queue(end))
		if err != nil {
			return nil, errors.Join(err, stop())
		}
		nodes = append(nodes, n)
		n.path.SetHop(addresses[1-end], n.peer, nil)
	}
	if err := errors.Join(connect(nodes[0], nodes[1]), connect(nodes[1], nodes[0])); err != nil {
		return nil, errors.Join(err, stop())
	}
	for _, n := range nodes {
		n.path.Start()
	}
	return stop, nil
}

func newNode(fabric *fake.Fabric, queue datapath.Queue) (*node, error) {
	defaults := config.Default()
	adapter := fabric.AddAdapter(fake.AdapterConfig{})
	device := adapter.Open()
	path, err := datapath.New(datapath.Config{
		Device: device, Binding: adapter.Binding(), Queues: []datapath.Queue{queue},
		Budget: datapath.Budget{MaxConnections: defaults.MaxConnections}, ForceRings: *rings,
		StallTimeout: defaults.StallTimeout, Stats: &stats.Set{}, Wake: func() {},
	})
	if err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return &node{adapter: adapter, device: device, path: path, peer: path.NewPeer(0, false)}, nil
}

func connect(from, to *node) error {
	out, err := from.path.NewConn(0, from.peer, 0, false)
	if err != nil {
		return err
	}
	in, err := to.path.NewConn(0, to.peer, 0, true)
	if err != nil {
		return err
	}
	return errors.Join(establish(in, out, from), establish(out, in, to))
}

func establish(c, remote *datapath.Conn, at *node) error {
	defaults := config.Default()
	for _, state := range []verbs.QPState{verbs.StateInit, verbs.StateRTR, verbs.StateRTS} {
		err := c.Modify(verbs.QPAttr{
			State: state, Port: 1, Path: at.adapter.Vector(), PathMTU: verbs.MTU4096, DestQPN: remote.QPN(),
			MinRNRTimer: 20, AckTimeout: defaults.AckTimeout, RetryCount: defaults.RetryCount, RNRRetry: defaults.RNRRetryCount,
		})
		if err != nil {
			return err
		}
	}
	c.Start(wire.Terms{MTU: *mtu, Features: wire.FeatureProbe | wire.FeatureOffload | wire.FeatureBatch})
	return nil
}

// failure reports what would make a sample worthless.
func (n *node) failure() error {
	for _, ev := range n.path.Events() {
		switch ev.Type {
		case datapath.Broken, datapath.Fatal:
			return fmt.Errorf("a worker or its connection failed: %w", ev.Err)
		case datapath.Stalled:
			return errors.New("a connection stalled")
		}
	}
	return nil
}
