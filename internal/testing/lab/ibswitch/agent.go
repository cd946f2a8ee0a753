package ibswitch

// answer turns a manager's request, which came in by a port, into its answer. It reports false for any other SMP.
func (s *Switch) answer(via Port, m MAD) bool {
	if m.Method() != Get && m.Method() != Set {
		return false
	}
	var update *block
	if m.Method() == Set {
		update = m.data()
	}
	value, outcome := s.access(via, m.Attribute(), m.modifier(), update)
	if m.Class() == ClassDirected {
		outcome |= returning
	}
	*m.data(), m[madMethod] = value, byte(GetResponse)
	be.PutUint16(m[madStatus:], uint16(outcome))
	return true
}

// access returns an attribute, after applying the update if there is one.
func (s *Switch) access(via Port, a Attribute, modifier uint32, update *block) (value block, outcome status) {
	switch a {
	case nodeDescription:
		copy(value[:], "lab switch")
		return value, success
	case nodeInfo:
		return describeNode(via), success
	case switchInfo:
		if update != nil {
			s.tables.info.take(update, &switchInfoSettable)
			s.tables.info[switchFlags] &^= update[switchFlags] & linkChanged
		}
		return s.tables.info, success
	case portInfo:
		return s.accessPort(via, Port(modifier), update)
	case pkeyTable:
		if modifier != 0 {
			return value, invalidValue
		}
		if update != nil {
			s.tables.pkeys = *update
		}
		return s.tables.pkeys, success
	case slToVLTable: // all on VL 0
		return value, success
	case unicastTable:
		return accessTable(s.tables.unicast[:], modifier, update)
	case multicastTable:
		return accessTable(s.tables.multicast[:], modifier, update)
	}
	return value, unsupported
}

func accessTable(table []block, index uint32, update *block) (block, status) {
	if index >= uint32(len(table)) {
		return block{}, invalidValue
	}
	if update != nil {
		table[index] = *update
	}
	return table[index], success
}

func (s *Switch) accessPort(via, n Port, update *block) (value block, outcome status) {
	if n > Ports {
		return value, invalidValue
	}
	p := &s.ports[n]
	if update != nil {
		p.info.take(update, &portInfoSettable)
		switch wanted := portState(update[portStateField] & 0xf); {
		case wanted == unchanged || n == 0:
		case wanted == down:
			s.train(n)
		case wanted >= armed && wanted == p.state()+1:
			p.setState(wanted)
		default:
			outcome = invalidValue
		}
	}
	value = p.info
	value[portLocalNumber] = byte(via)
	return value, outcome
}

func describeNode(via Port) block {
	const version, isSwitch, systemGUID, nodeGUID, portGUID, partitions, localPort = 1, 2, 4, 12, 20, 28, 36
	info := block{version, version, isSwitch, Ports, localPort: byte(via)}
	for _, offset := range []int{systemGUID, nodeGUID, portGUID} {
		be.PutUint64(info[offset:], uint64(NodeGUID))
	}
	be.PutUint16(info[partitions:], blockSize/2)
	return info
}

// reportLinkChange sends trap 128, once: a manager that misses it finds the flag at its next sweep.
func (s *Switch) reportLinkChange() {
	s.tables.info[switchFlags] |= linkChanged
	self := &s.ports[0]
	if self.managerLID() == 0 {
		return
	}
	m := make(MAD, madSize)
	copy(m, []byte{1, byte(ClassLIDRouted), 1, byte(Trap)})
	s.traps++
	be.PutUint64(m[madTID:], s.traps)
	be.PutUint16(m[madAttribute:], uint16(notice))

	const genericAndUrgent, fromSwitch, number, issuer, details = 0x81, 2, 128, 6, 10
	*m.data() = block{genericAndUrgent, 0, 0, fromSwitch, 0, number}
	be.PutUint16(m.data()[issuer:], uint16(self.lid()))
	be.PutUint16(m.data()[details:], uint16(self.lid()))
	s.forward(smpPacket(self.lid(), self.managerLID(), m))
}
