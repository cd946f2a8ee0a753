package main

import (
	"encoding/hex"
	"strconv"
	"strings"

	"ipoibd/verbs"
)

func (h *holder) addFrame(text string) error {
	start, sizeText, padded := strings.Cut(text, ":")
	frame, err := hex.DecodeString(start)
	if err != nil {
		return err
	}
	if padded {
		size, err := strconv.Atoi(sizeText)
		if err != nil {
			return err
		}
		frame = append(frame, make([]byte, max(size-len(frame), 0))...)
	}
	h.frames = append(h.frames, frame)
	return nil
}

func (h *holder) sendFrames() error {
	for _, frame := range h.frames {
		memory, err := h.device.Allocate(len(frame) + 1) // an empty frame needs a key too
		if err != nil {
			return err
		}
		buf := memory.Bytes()[:copy(memory.Bytes(), frame)]
		if _, err := h.established[0].qp.PostSend([]verbs.Send{{Buf: buf, LKey: memory.LKey(), Signaled: true}}); err != nil {
			return err
		}
	}
	return nil
}
