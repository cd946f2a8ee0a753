package fake

import (
	"math/rand/v2"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/rdma/ibcm"
	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

const (
	attributeREQ mad.Attribute = 0x10
	attributeREJ mad.Attribute = 0x12
	// listenBacklog is how many unread requests the kernel keeps for a listener.
	listenBacklog = 1024
	// maxRequestData is what librdmacm's own header leaves of a REQ's private data.
	maxRequestData = 56
)

// RDMACM is a Signaller that behaves as librdmacm does: it dials an underlay address and
// port, and leaves requests unread while none are admitted. Package ibcm plays the kernel.
type RDMACM struct {
	*ibcm.CM
	adapter *Adapter
	gate    gate
}

// OpenRDMACM listens on a port of the adapter's address. It takes the adapter's MAD port.
func (a *Adapter) OpenRDMACM(port uint16, counters *stats.Set) *RDMACM {
	r := &RDMACM{adapter: a, gate: gate{MADPort: a.OpenMAD()}}
	r.CM = ibcm.New(ibcm.Config{
		Port: &r.gate, Binding: a.Binding(), NodeGUID: a.GUID(), QPN: verbs.QPN(port),
		Stats: counters, Rand: a.fabric.Rand(),
	})
	return r
}

// Rand returns a new generator that the fabric's seed decides.
func (f *Fabric) Rand() *rand.Rand {
	defer f.lock().Unlock()
	return rand.New(rand.NewPCG(f.rng.Uint64(), f.rng.Uint64())) //nolint:gosec // It must be repeatable.
}

// Port is where to wait for input.
func (r *RDMACM) Port() *MADPort { return r.gate.MADPort }

// Poll implements signalling.Signaller.
func (r *RDMACM) Poll(now time.Time, admit bool) (signalling.Event, bool, error) {
	r.gate.open = admit
	return r.CM.Poll(now, true)
}

// Resolve implements signalling.Signaller.
func (r *RDMACM) Resolve(target signalling.Target) (signalling.ID, error) {
	mu := r.adapter.fabric.lock()
	path, err := r.adapter.pathTo(verbs.GIDFromAddr(target.Underlay.Addr()))
	mu.Unlock()
	if err != nil {
		return 0, err
	}
	return r.CM.Resolve(signalling.Target{Path: path, QPN: verbs.QPN(target.Underlay.Port())})
}

// Connect implements signalling.Signaller.
func (r *RDMACM) Connect(id signalling.ID, p signalling.Params) error {
	if len(p.PrivateData) > maxRequestData {
		return failure(CallConnect, unix.EINVAL)
	}
	return r.CM.Connect(id, p)
}

// Close implements signalling.Signaller. Peers are told, as they are when a process dies.
func (r *RDMACM) Close() error {
	_ = r.CM.Close() // It has nothing that can fail.
	return r.gate.Close()
}

// gate holds back requests while it is shut, with the REJs that withdraw them.
type gate struct {
	*MADPort
	open   bool
	unread ring[letter]
}

func (g *gate) Receive(d *mad.Datagram) (mad.Address, bool, error) {
	if g.open && g.unread.len > 0 {
		l := g.unread.pop()
		*d = l.datagram
		return l.from, true, nil
	}
	for {
		from, ok, err := g.MADPort.Receive(d)
		if !ok || g.open {
			return from, ok, err
		}
		h, _ := d.Header()
		withdraws := h.Attribute == attributeREJ && [4]byte(d.Body()[4:]) == [4]byte{}
		if h.Attribute != attributeREQ && !withdraws {
			return from, true, nil
		}
		if withdraws || g.unread.len < listenBacklog {
			g.unread.push(letter{from, *d})
		}
	}
}
