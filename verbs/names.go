package verbs

import "strconv"

var statusNames = [...]string{
	StatusSuccess:          "success",
	StatusLocalLength:      "message larger than the receive buffer",
	2:                      "local queue pair operation error",
	3:                      "local EE context operation error",
	4:                      "buffer outside registered memory",
	StatusFlushed:          "flushed",
	6:                      "memory window bind error",
	7:                      "bad response from the peer",
	8:                      "local access error",
	StatusRemoteInvalid:    "the peer refused the message as invalid or too large",
	10:                     "remote access error",
	11:                     "the peer could not complete the operation",
	StatusRetryExceeded:    "no acknowledgement from the peer (retries exceeded)",
	StatusRNRRetryExceeded: "the peer had no receive buffer (RNR retries exceeded)",
	14:                     "local RDD violation",
	15:                     "remote invalid RD request",
	16:                     "aborted by the peer",
	17:                     "invalid EE context number",
	18:                     "invalid EE context state",
	19:                     "fatal adapter error",
	20:                     "response timeout",
	21:                     "general adapter error",
}

func (s Status) String() string {
	if int(s) < len(statusNames) {
		return statusNames[s]
	}
	return "completion status " + strconv.Itoa(int(s))
}

var eventNames = [...]string{
	EventOther:            "other event",
	EventQPError:          "queue pair error",
	EventCommEstablished:  "communication established",
	EventLastWQEReached:   "last WQE reached",
	EventCQError:          "completion queue error",
	EventSRQError:         "shared receive queue error",
	EventDeviceFatal:      "device failed or removed",
	EventPortActive:       "port active",
	EventPortError:        "port down",
	EventLIDChange:        "LID changed",
	EventPKeyChange:       "P_Key table changed",
	EventGIDChange:        "GID table changed",
	EventSMChange:         "subnet manager changed",
	EventClientReregister: "subnet manager asked clients to register again",
}

func (t EventType) String() string {
	if int(t) < len(eventNames) {
		return eventNames[t]
	}
	return "event " + strconv.Itoa(int(t))
}
