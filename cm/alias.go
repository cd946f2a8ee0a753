package cm

import (
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/report/stats"
	"ipoibd/internal/report/status"
	"ipoibd/internal/wire"
)

// These names let another module use the package. They are as much a promise as the rest of it.
type (
	// Hello is what a node says of itself in a REQ, a REP or a REJ.
	Hello = wire.Hello
	// Features is a set of extensions to RFC 4755.
	Features = wire.Features
	// Terms is what the two ends of a connection agreed.
	Terms = wire.Terms
	// PeerState sums up a peer.
	PeerState = status.PeerState
	// Stats is every counter of a node. The zero value is ready, and packages datapath and metrics take the same.
	Stats = stats.Set

	// Signaller exchanges the CM messages of a Manager, whose owner passes each Event from Poll to Signal.
	Signaller = signalling.Signaller
	// SignalID is a Signaller's name for a connection. It is never zero and never reused.
	SignalID = signalling.ID
	// Target is where to dial.
	Target = signalling.Target
	// Params is what a REQ or a REP says about the sender's side.
	Params = signalling.Params
	// Event is a Signaller's news of one connection.
	Event = signalling.Event
	// EventType is what happened.
	EventType = signalling.EventType
	// RejectReason is the reason code of a REJ.
	RejectReason = signalling.RejectReason
)

// The extensions. One is used on a connection only if both ends offered it.
const (
	FeatureProbe   = wire.FeatureProbe   // liveness probes and echoes
	FeatureOffload = wire.FeatureOffload // unfinished checksums and whole TSO packets
	FeatureBatch   = wire.FeatureBatch   // several packets in one message

	FeatureUDPOffload = wire.FeatureUDPOffload // with FeatureOffload: whole packets of up to 64 UDP datagrams
)

// The states of a peer.
const (
	PeerIdle       = status.PeerIdle // no connection, and no sign of trouble
	PeerConnecting = status.PeerConnecting
	PeerUp         = status.PeerUp
	PeerDown       = status.PeerDown
)

// The types of Event.
const (
	Resolved     = signalling.Resolved     // the target has a route
	Requested    = signalling.Requested    // a REQ arrived; the ID is new
	Replied      = signalling.Replied      // a REP arrived
	Established  = signalling.Established  // the RTU arrived
	Rejected     = signalling.Rejected     // a REJ arrived
	Disconnected = signalling.Disconnected // a DREQ arrived, or ours was answered or timed out
	Failed       = signalling.Failed       // no route, no answer, or a local error
)

// The reasons for a REJ that a Manager tells apart.
const (
	RejectNoQP       = signalling.RejectNoQP
	RejectTimeout    = signalling.RejectTimeout
	RejectNoListener = signalling.RejectNoListener
	RejectStale      = signalling.RejectStale
	RejectConsumer   = signalling.RejectConsumer // the other side called Reject
)
