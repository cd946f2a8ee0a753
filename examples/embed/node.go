package main

import (
	"errors"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"time"

	"ipoibd/cm"
	"ipoibd/datapath"
	"ipoibd/verbs"
)

// thePeer is the one other node.
const thePeer cm.PeerID = 1

// node joins a datapath to a connection manager, whose Host it is.
type node struct {
	device  *verbs.Device
	queue   *queue
	path    *datapath.Path
	conns   *cm.Manager
	signals *signaller
	report  report

	peer     *datapath.Peer
	peerAddr netip.Addr
}

var _ cm.Host = (*node)(nil)

func openNode(at place, peerAddr netip.Addr, signals *signaller, wake chan<- struct{}) (_ *node, err error) {
	n := &node{signals: signals, peerAddr: peerAddr}
	defer func() {
		if err != nil {
			err = errors.Join(err, n.close())
		}
	}()
	if n.device, err = verbs.Open(at.device); err != nil {
		return nil, err
	}
	gid, err := at.findGID(n.device)
	if err != nil {
		return nil, err
	}
	cfg, err := datapath.NewConfig(n.device, at.port, gid, 0)
	if err != nil {
		return nil, err
	}
	if n.queue, err = newQueue(); err != nil {
		return nil, err
	}
	cfg.Queues = []datapath.Queue{n.queue}
	cfg.Budget = datapath.Budget{Memory: 4 << 20, MaxConnections: 4}
	cfg.StallTimeout = 3 * time.Second
	cfg.Stats = n.report.Stats()
	cfg.Wake = func() {
		select {
		case wake <- struct{}{}:
		default: // one is pending already
		}
	}
	if n.path, err = datapath.New(cfg); err != nil {
		return nil, err
	}
	n.peer = n.path.NewPeer(uint64(thePeer), false)
	peers := new(datapath.PrefixTable[*datapath.Peer])
	peers.Insert(netip.PrefixFrom(peerAddr, peerAddr.BitLen()), n.peer)
	n.path.SetRoutes(&datapath.Routes{Static: peers})
	n.path.Start()

	port := cfg.Binding
	signals.mtu = port.Attr.MTU
	signals.way = verbs.AddressVector{
		Port: port.Port, DLID: port.Attr.LID, Global: true, DGID: gid.GID, GIDIndex: gid.Index, HopLimit: 1,
	}
	n.conns = newManager(n, signals, n.path.QPN(), n.path.Plan(), cfg.Stats)
	n.conns.AddPeer(time.Now(), thePeer, peerAddr.String())
	n.conns.SetTarget(thePeer, cm.Target{}) // our signaller knows only one
	return n, nil
}

func newManager(host cm.Host, signals cm.Signaller, udQPN verbs.QPN, plan datapath.Plan, stats *cm.Stats) *cm.Manager {
	return cm.New(cm.Config{
		Policy:    cm.Policy{MTU: 65520, Backlog: 4, DialTimeout: patience},
		Signaller: signals,
		Host:      host,
		Hello:     cm.Hello{QPN: udQPN, Extended: true, Features: cm.FeatureBatch, Incarnation: rand.Uint64()},
		Workers:   1,
		SRQ:       plan.SRQ, OutboundLimit: plan.OutboundLimit, InboundLimit: plan.InboundLimit,
		RetryCount: 6, RNRRetry: 7, AckTimeout: 16,
		Stats: stats,
		Log:   slog.Default(),
		Rand:  rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())),
	})
}

func (n *node) close() (err error) {
	if n.path != nil {
		err = n.path.Close()
	}
	if n.queue != nil {
		err = errors.Join(err, n.queue.close())
	}
	if n.device != nil {
		err = errors.Join(err, n.device.Close())
	}
	return err
}

// step hands each part the news of the others.
func (n *node) step(now time.Time) error {
	if err := n.takeDeviceEvents(); err != nil {
		return err
	}
	for _, event := range n.path.Events() {
		if err := n.onWorkerEvent(now, event); err != nil {
			return err
		}
	}
	if err := takeSignals(now, n.signals, n.conns); err != nil {
		return err
	}
	n.conns.Tick(now)
	n.report.publish(n.conns, n.peerAddr.String())
	return nil
}

func (n *node) takeDeviceEvents() error {
	for {
		event, ok, err := n.device.NextEvent()
		if !ok {
			return err
		}
		if err := n.path.DeviceEvent(event); err != nil {
			return err
		}
	}
}

func takeSignals(now time.Time, from cm.Signaller, to *cm.Manager) error {
	for {
		event, ok, err := from.Poll(now, to.Admits(now))
		if !ok {
			return err
		}
		to.Signal(now, event)
	}
}

var connectionNews = map[datapath.EventType]cm.News{
	datapath.FirstData: cm.FirstData, datapath.Quiet: cm.Quiet, datapath.Broken: cm.Broken,
	datapath.Stalled: cm.Stalled, datapath.Reaped: cm.Reaped,
}

func (n *node) onWorkerEvent(now time.Time, event datapath.Event) error {
	switch event.Type {
	case datapath.NeedConnection:
		n.conns.Demand(now, thePeer, event.Worker)
	case datapath.HoldsBuffers:
		n.conns.CloseInbound(now, event.Worker, cm.ConnID(event.Conn.Tag))
	case datapath.SRQExhausted:
		n.conns.CloseInbound(now, event.Worker, 0)
	case datapath.Fatal:
		return event.Err
	default:
		if news, ok := connectionNews[event.Type]; ok { // the rest is for discovery and echoes
			n.conns.Report(now, cm.ConnID(event.Conn.Tag), news, event.Err)
		}
	}
	return nil
}

// Identify lets every request in, since only the peer can reach our signaller.
func (n *node) Identify(verbs.GID, cm.Hello) (cm.PeerID, bool) { return thePeer, true }

// NewQP tags the queue pair with its connection, which is how its news finds the way back.
func (n *node) NewQP(conn cm.ConnID, _ cm.PeerID, worker int, inbound bool) (cm.QP, error) {
	qp, err := n.path.NewConn(uint64(conn), n.peer, worker, inbound)
	if err != nil {
		return nil, err
	}
	return qp, nil
}

func (n *node) Unreachable(_ cm.PeerID, worker int) { n.path.Unreachable(n.peer, worker) }

// Suspect is where a node with ARP would ask for the peer's link address again.
func (n *node) Suspect(cm.PeerID) {}
