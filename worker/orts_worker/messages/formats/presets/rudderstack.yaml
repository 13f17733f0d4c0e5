# RudderStack's events follow Segment's specification in every field that is read.
extends: segment
