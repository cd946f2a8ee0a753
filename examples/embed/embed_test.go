package main

import (
	"strings"
	"testing"
	"time"

	"ipoibd/cm"
	"ipoibd/datapath"
	"ipoibd/verbs"
)

// paperNode is a cm.Host, and its one cm.QP, with no device beneath.
type paperNode struct {
	t       *testing.T
	qpn     verbs.QPN
	signals *signaller
	conns   *cm.Manager
	report  report

	conn  cm.ConnID
	attr  verbs.QPAttr
	terms cm.Terms
	news  []cm.News // what a worker would say
}

func newPaperNode(t *testing.T, qpn verbs.QPN, signals *signaller) *paperNode {
	n := &paperNode{t: t, qpn: qpn, signals: signals}
	n.conns = newManager(n, signals, qpn, datapath.Plan{OutboundLimit: 1, InboundLimit: 1}, n.report.Stats())
	n.conns.AddPeer(time.Now(), thePeer, "other")
	n.conns.SetTarget(thePeer, cm.Target{})
	return n
}

func (n *paperNode) Identify(verbs.GID, cm.Hello) (cm.PeerID, bool) { return thePeer, true }
func (n *paperNode) Unreachable(cm.PeerID, int)                     { n.t.Error("the peer is unreachable") }
func (n *paperNode) Suspect(cm.PeerID)                              {}

func (n *paperNode) NewQP(conn cm.ConnID, _ cm.PeerID, _ int, _ bool) (cm.QP, error) {
	n.conn = conn
	return n, nil
}

func (n *paperNode) QPN() verbs.QPN                 { return n.qpn }
func (n *paperNode) Modify(attr verbs.QPAttr) error { n.attr = attr; return nil }
func (n *paperNode) Start(terms cm.Terms)           { n.terms = terms }
func (n *paperNode) Probe()                         {}
func (n *paperNode) Activity() (used, heard uint64) { return 0, 0 }
func (n *paperNode) Quiesce()                       { n.news = append(n.news, cm.Quiet) }
func (n *paperNode) Discard()                       { n.t.Error("a queue pair never ran") }
func (n *paperNode) Drain()                         { n.news = append(n.news, cm.Reaped) }

// settle gives the nodes more turns than any exchange takes. No time passes, so no timeout helps.
func settle(now time.Time, nodes ...*paperNode) {
	for range 8 {
		for _, n := range nodes {
			for ; len(n.news) > 0; n.news = n.news[1:] {
				n.conns.Report(now, n.conn, n.news[0], nil)
			}
			if err := takeSignals(now, n.signals, n.conns); err != nil {
				n.t.Fatal(err)
			}
			n.conns.Tick(now)
			n.report.publish(n.conns, "other")
		}
	}
}

func TestConnectScrapeAndClose(t *testing.T) {
	signalsA, signalsB := newSignallers()
	a, b := newPaperNode(t, 0xa, signalsA), newPaperNode(t, 0xb, signalsB)
	now := time.Now()
	a.conns.Demand(now, thePeer, 0)
	settle(now, a, b)
	for n, other := range map[*paperNode]*paperNode{a: b, b: a} {
		if n.attr.State != verbs.StateRTS || n.attr.DestQPN != other.qpn || n.terms != (cm.Terms{MTU: 65520, Features: cm.FeatureBatch}) {
			t.Errorf("queue pair %v: %+v, %+v", n.qpn, n.attr, n.terms)
		}
	}

	page, err := scrape(&b.report)
	if want := `ipoibd_peer_state{peer="other",state="up"} 1`; err != nil || !strings.Contains(string(page), want) {
		t.Errorf("no %s (%v) in:\n%s", want, err, page)
	}

	a.conns.Shutdown(now)
	settle(now, a, b)
	if left := a.conns.Len() + b.conns.Len() + len(signalsA.conns) + len(signalsB.conns); left != 0 {
		t.Errorf("%d connections or handshakes are left", left)
	}
}
