package ibcm

import (
	"time"

	"ipoibd/internal/deadline"
	"ipoibd/internal/rdma/mad"
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/verbs"
)

// state is where a connection stands. A REJ, a timeout or Release leads from any state
// after idle straight to timewait.
//
//	idle → reqSent → repReceived ─┐               ┌→ dreqSent ─────┐
//	                              ├→ established ─┤                ├→ timewait
//	     reqReceived → repSent ───┘               └→ dreqReceived ─┘
type state uint8

const (
	idle state = iota
	reqSent
	repReceived
	reqReceived
	repSent
	established
	dreqSent
	dreqReceived
	timewait
)

func (s state) String() string {
	return [...]string{
		"idle", "REQ sent", "REP received", "REQ received", "REP sent", "established",
		"DREQ sent", "DREQ received", "timewait",
	}[s]
}

// conn is our end of a connection.
type conn struct {
	id      signalling.ID
	state   state
	dialled bool
	service serviceID
	path    subnet.Path
	tid     mad.TID // of the exchange under way

	local, remote endpoint
	// For our queue pair.
	ackTimeout, retryCount, rnrRetry uint8

	// last is our latest REQ, REP, RTU, DREQ or REJ, for sending again.
	last                    message
	interval                time.Duration
	maxResends, resendsLeft uint8
	extended                bool // an MRA has put off the next resend of last
	resendTimer             deadline.Timer[*conn]
	timewaitEnd             time.Time
}

// endpoint is what one side announced. The remote one is zero until its REQ or REP arrives.
type endpoint struct {
	commID commID
	guid   verbs.GUID
	qpn    verbs.QPN
	psn    verbs.PSN
}

func (c *conn) ends() ends        { return ends{sender: c.local.commID, recipient: c.remote.commID} }
func (c *conn) peer() mad.Address { return mad.AddressOf(c.path.Vector) }

// origin is the part of a MAD's source that the fabric always shows. It is part of each key
// that a peer chooses, so that no port can touch the connections of another.
type origin struct {
	lid verbs.LID
	gid verbs.GID
}

// requestKey finds the connection that a REQ has made already.
type requestKey struct {
	origin origin
	guid   verbs.GUID
	commID commID
}

// qpKey finds the connection that a remote queue pair is in.
type qpKey struct {
	origin origin
	guid   verbs.GUID
	qpn    verbs.QPN
}

func (m *CM) originOf(a mad.Address) origin {
	if m.cfg.Binding.Attr.InfiniBand {
		return origin{lid: a.LID}
	}
	return origin{gid: a.GID}
}

// isPeer reports whether a MAD came from the other end of c.
func (m *CM) isPeer(c *conn, from mad.Address) bool {
	return m.originOf(from) == m.originOf(c.peer()) && (!from.Global || from.GID == c.path.Vector.DGID)
}

func (m *CM) requestKeyOf(c *conn) requestKey {
	return requestKey{m.originOf(c.peer()), c.remote.guid, c.remote.commID}
}

func (m *CM) qpKeyOf(c *conn) qpKey {
	return qpKey{m.originOf(c.peer()), c.remote.guid, c.remote.qpn}
}

func (m *CM) newConn(path subnet.Path) *conn {
	m.lastID++
	m.lastCommID++
	for m.lastCommID == 0 || m.byCommID[m.lastCommID] != nil {
		m.lastCommID++
	}
	c := &conn{
		id: m.lastID, path: path,
		local: endpoint{commID: m.lastCommID, guid: m.cfg.NodeGUID, psn: verbs.PSN(m.cfg.Rand.Uint32N(1 << 24))},
	}
	m.byID[c.id], m.byCommID[c.local.commID] = c, c
	return c
}

// retire stops c's resends and lets the remote queue pair be used again.
func (m *CM) retire(c *conn) {
	m.stopResending(c)
	if key := m.qpKeyOf(c); m.byQP[key] == c {
		delete(m.byQP, key)
	}
}

// forget makes c unknown to the wire. Its ID lasts until Release.
func (m *CM) forget(c *conn) {
	m.retire(c)
	delete(m.byCommID, c.local.commID)
	if !c.dialled {
		delete(m.byRequest, m.requestKeyOf(c))
	}
}
