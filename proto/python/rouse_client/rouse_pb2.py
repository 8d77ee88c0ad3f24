"""The messages and enums of rouse.proto. generate.py writes this file; do not edit it."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING

from google.protobuf import descriptor_pool

# A pool of its own cannot clash with another copy of rouse.proto in the process.
DESCRIPTOR = descriptor_pool.DescriptorPool().AddSerializedFile(
    base64.b64decode(
        "Cgtyb3VzZS5wcm90bxIFcm91c2UidAoKQ2FsbEhlYWRlchIXCgdjYWxsX2lkGAEgASgEUgZjYWxsSWQSFgoGbWV0"
        "aG9kGAIgASgJUgZtZXRob2QSHQoKdGltZW91dF9tcxgDIAEoBFIJdGltZW91dE1zEhYKBmNhbmNlbBgEIAEoCFIG"
        "Y2FuY2VsImEKC1JlcGx5SGVhZGVyEhcKB2NhbGxfaWQYASABKARSBmNhbGxJZBIfCgRjb2RlGAIgASgOMgsucm91"
        "c2UuQ29kZVIEY29kZRIYCgdtZXNzYWdlGAMgASgJUgdtZXNzYWdlIjoKCUxvZ2l0QmlhcxIZCgh0b2tlbl9pZBgB"
        "IAEoBVIHdG9rZW5JZBISCgRiaWFzGAIgASgCUgRiaWFzIpoHCg5TYW1wbGluZ1BhcmFtcxIgCgt0ZW1wZXJhdHVy"
        "ZRgBIAEoAlILdGVtcGVyYXR1cmUSEwoFdG9wX2sYAiABKAVSBHRvcEsSEwoFdG9wX3AYAyABKAJSBHRvcFASEwoF"
        "bWluX3AYBCABKAJSBG1pblASKQoQcHJlc2VuY2VfcGVuYWx0eRgFIAEoAlIPcHJlc2VuY2VQZW5hbHR5EisKEWZy"
        "ZXF1ZW5jeV9wZW5hbHR5GAYgASgCUhBmcmVxdWVuY3lQZW5hbHR5Ei0KEnJlcGV0aXRpb25fcGVuYWx0eRgHIAEo"
        "AlIRcmVwZXRpdGlvblBlbmFsdHkSEgoEc2VlZBgIIAEoA1IEc2VlZBIvCgpsb2dpdF9iaWFzGAkgAygLMhAucm91"
        "c2UuTG9naXRCaWFzUglsb2dpdEJpYXMSLgoRYWxsb3dlZF90b2tlbl9pZHMYCiADKAVCAhABUg9hbGxvd2VkVG9r"
        "ZW5JZHMSHQoKbWluX3Rva2VucxgLIAEoBVIJbWluVG9rZW5zEh0KCm1heF90b2tlbnMYDCABKAVSCW1heFRva2Vu"
        "cxIoCg5zdG9wX3Rva2VuX2lkcxgNIAMoBUICEAFSDHN0b3BUb2tlbklkcxISCgRzdG9wGA4gAygMUgRzdG9wEh0K"
        "Cmlnbm9yZV9lb3MYDyABKAhSCWlnbm9yZUVvcxIPCgFuGBAgASgFOgExUgFuEhoKCGxvZ3Byb2JzGBEgASgFUghs"
        "b2dwcm9icxInCg9wcm9tcHRfbG9ncHJvYnMYEiABKAVSDnByb21wdExvZ3Byb2JzEjgKDWxvZ3Byb2JzX21vZGUY"
        "EyABKA4yEy5yb3VzZS5Mb2dwcm9ic01vZGVSDGxvZ3Byb2JzTW9kZRI6ChppbmNsdWRlX3N0b3Bfc3RyX2luX291"
        "dHB1dBgUIAEoCFIWaW5jbHVkZVN0b3BTdHJJbk91dHB1dBI0ChNza2lwX3NwZWNpYWxfdG9rZW5zGBUgASgIOgR0"
        "cnVlUhFza2lwU3BlY2lhbFRva2VucxIbCgliYWRfd29yZHMYFiADKAxSCGJhZFdvcmRzEjIKFXJldHVybl9yb3V0"
        "ZWRfZXhwZXJ0cxgXIAEoCFITcmV0dXJuUm91dGVkRXhwZXJ0cxI9Chtyb3V0ZWRfZXhwZXJ0c19wcm9tcHRfc3Rh"
        "cnQYGCABKAVSGHJvdXRlZEV4cGVydHNQcm9tcHRTdGFydCKvAgoPR2VuZXJhdGVSZXF1ZXN0EhYKBnByb21wdBgB"
        "IAEoDFIGcHJvbXB0EiwKEHByb21wdF90b2tlbl9pZHMYAiADKAVCAhABUg5wcm9tcHRUb2tlbklkcxIxCghzYW1w"
        "bGluZxgDIAEoCzIVLnJvdXNlLlNhbXBsaW5nUGFyYW1zUghzYW1wbGluZxIyChJhZGRfc3BlY2lhbF90b2tlbnMY"
        "BCABKAg6BHRydWVSEGFkZFNwZWNpYWxUb2tlbnMSHQoKY2FjaGVfc2FsdBgFIAEoDFIJY2FjaGVTYWx0EhoKCHBy"
        "aW9yaXR5GAYgASgFUghwcmlvcml0eRI0ChZ0cnVuY2F0ZV9wcm9tcHRfdG9rZW5zGAcgASgFUhR0cnVuY2F0ZVBy"
        "b21wdFRva2VucyJMCghUb29sQ2FsbBIOCgJpZBgBIAEoCVICaWQSEgoEbmFtZRgCIAEoDFIEbmFtZRIcCglhcmd1"
        "bWVudHMYAyABKAxSCWFyZ3VtZW50cyK/AQoLQ2hhdE1lc3NhZ2USEgoEcm9sZRgBIAEoCVIEcm9sZRIYCgdjb250"
        "ZW50GAIgASgMUgdjb250ZW50EhwKCXJlYXNvbmluZxgDIAEoDFIJcmVhc29uaW5nEi4KCnRvb2xfY2FsbHMYBCAD"
        "KAsyDy5yb3VzZS5Ub29sQ2FsbFIJdG9vbENhbGxzEiAKDHRvb2xfY2FsbF9pZBgFIAEoCVIKdG9vbENhbGxJZBIS"
        "CgRuYW1lGAYgASgMUgRuYW1lIpoECgtDaGF0UmVxdWVzdBIuCghtZXNzYWdlcxgBIAMoCzISLnJvdXNlLkNoYXRN"
        "ZXNzYWdlUghtZXNzYWdlcxIUCgV0b29scxgCIAMoDFIFdG9vbHMSMQoIc2FtcGxpbmcYAyABKAsyFS5yb3VzZS5T"
        "YW1wbGluZ1BhcmFtc1IIc2FtcGxpbmcSLAoSYWRkX3NwZWNpYWxfdG9rZW5zGAQgASgIUhBhZGRTcGVjaWFsVG9r"
        "ZW5zEh0KCmNhY2hlX3NhbHQYBSABKAxSCWNhY2hlU2FsdBIaCghwcmlvcml0eRgGIAEoBVIIcHJpb3JpdHkSNAoW"
        "dHJ1bmNhdGVfcHJvbXB0X3Rva2VucxgHIAEoBVIUdHJ1bmNhdGVQcm9tcHRUb2tlbnMSMAoUY2hhdF90ZW1wbGF0"
        "ZV9rd2FyZ3MYCCABKAxSEmNoYXRUZW1wbGF0ZUt3YXJncxIyChVhZGRfZ2VuZXJhdGlvbl9wcm9tcHQYCSABKAhS"
        "E2FkZEdlbmVyYXRpb25Qcm9tcHQSNAoWY29udGludWVfZmluYWxfbWVzc2FnZRgKIAEoCFIUY29udGludWVGaW5h"
        "bE1lc3NhZ2USLgoQcGFyc2VfdG9vbF9jYWxscxgLIAEoCDoEdHJ1ZVIOcGFyc2VUb29sQ2FsbHMSJwoPc3BsaXRf"
        "cmVhc29uaW5nGAwgASgIUg5zcGxpdFJlYXNvbmluZyKnAQoNVG9rZW5Mb2dwcm9icxIZCgh0b2tlbl9pZBgBIAEo"
        "BVIHdG9rZW5JZBIYCgdsb2dwcm9iGAIgASgCUgdsb2dwcm9iEhIKBHJhbmsYAyABKA1SBHJhbmsSJgoNdG9wX3Rv"
        "a2VuX2lkcxgEIAMoBUICEAFSC3RvcFRva2VuSWRzEiUKDHRvcF9sb2dwcm9icxgFIAMoAkICEAFSC3RvcExvZ3By"
        "b2JzIv4CCgtTYW1wbGVEZWx0YRIUCgVpbmRleBgBIAEoDVIFaW5kZXgSHwoJdG9rZW5faWRzGAIgAygFQgIQAVII"
        "dG9rZW5JZHMSEgoEdGV4dBgDIAEoDFIEdGV4dBIwCghsb2dwcm9icxgEIAMoCzIULnJvdXNlLlRva2VuTG9ncHJv"
        "YnNSCGxvZ3Byb2JzEjgKDWZpbmlzaF9yZWFzb24YBSABKA4yEy5yb3VzZS5GaW5pc2hSZWFzb25SDGZpbmlzaFJl"
        "YXNvbhIiCg1zdG9wX3Rva2VuX2lkGAYgASgFUgtzdG9wVG9rZW5JZBIfCgtzdG9wX3N0cmluZxgHIAEoDFIKc3Rv"
        "cFN0cmluZxIcCglyZWFzb25pbmcYCCABKAxSCXJlYXNvbmluZxIuCgp0b29sX2NhbGxzGAkgAygLMg8ucm91c2Uu"
        "VG9vbENhbGxSCXRvb2xDYWxscxIlCg5yb3V0ZWRfZXhwZXJ0cxgKIAEoDFINcm91dGVkRXhwZXJ0cyJ+CgVVc2Fn"
        "ZRIjCg1wcm9tcHRfdG9rZW5zGAEgASgNUgxwcm9tcHRUb2tlbnMSIwoNY2FjaGVkX3Rva2VucxgCIAEoDVIMY2Fj"
        "aGVkVG9rZW5zEisKEWNvbXBsZXRpb25fdG9rZW5zGAMgASgNUhBjb21wbGV0aW9uVG9rZW5zIvUBCg1HZW5lcmF0"
        "ZVJlcGx5EiwKEHByb21wdF90b2tlbl9pZHMYASADKAVCAhABUg5wcm9tcHRUb2tlbklkcxI9Cg9wcm9tcHRfbG9n"
        "cHJvYnMYAiADKAsyFC5yb3VzZS5Ub2tlbkxvZ3Byb2JzUg5wcm9tcHRMb2dwcm9icxIsCgdzYW1wbGVzGAMgAygL"
        "MhIucm91c2UuU2FtcGxlRGVsdGFSB3NhbXBsZXMSIgoFdXNhZ2UYBCABKAsyDC5yb3VzZS5Vc2FnZVIFdXNhZ2US"
        "JQoOd2VpZ2h0X3ZlcnNpb24YBSABKAlSDXdlaWdodFZlcnNpb24iWQoPVG9rZW5pemVSZXF1ZXN0EhIKBHRleHQY"
        "ASABKAxSBHRleHQSMgoSYWRkX3NwZWNpYWxfdG9rZW5zGAIgASgIOgR0cnVlUhBhZGRTcGVjaWFsVG9rZW5zIjAK"
        "DVRva2VuaXplUmVwbHkSHwoJdG9rZW5faWRzGAEgAygFQgIQAVIIdG9rZW5JZHMiZAoRRGV0b2tlbml6ZVJlcXVl"
        "c3QSHwoJdG9rZW5faWRzGAEgAygFQgIQAVIIdG9rZW5JZHMSLgoTc2tpcF9zcGVjaWFsX3Rva2VucxgCIAEoCFIR"
        "c2tpcFNwZWNpYWxUb2tlbnMiJQoPRGV0b2tlbml6ZVJlcGx5EhIKBHRleHQYASABKAxSBHRleHQiDwoNU3RhdHVz"
        "UmVxdWVzdCK+AQoEUmFuaxISCgRyYW5rGAEgASgNUgRyYW5rEhIKBGhvc3QYAiABKAlSBGhvc3QSEAoDcGlkGAMg"
        "ASgNUgNwaWQSFgoGZGV2aWNlGAQgASgJUgZkZXZpY2USIAoLZGVzY3JpcHRpb24YBSABKAlSC2Rlc2NyaXB0aW9u"
        "EiEKDHdlaWdodF9ieXRlcxgGIAEoBFILd2VpZ2h0Qnl0ZXMSHwoLY2FjaGVfYnl0ZXMYByABKARSCmNhY2hlQnl0"
        "ZXMi/wYKC1N0YXR1c1JlcGx5EiIKBXN0YXRlGAEgASgOMgwucm91c2UuU3RhdGVSBXN0YXRlEhgKB3ZlcnNpb24Y"
        "AiABKAlSB3ZlcnNpb24SFAoFbW9kZWwYAyABKAlSBW1vZGVsEhAKA3BpZBgEIAEoDVIDcGlkEicKD3dvcmtlcl9l"
        "bmRwb2ludBgFIAEoCVIOd29ya2VyRW5kcG9pbnQSIQoFcmFua3MYBiADKAsyCy5yb3VzZS5SYW5rUgVyYW5rcxIU"
        "CgVkdHlwZRgHIAEoCVIFZHR5cGUSHQoKdm9jYWJfc2l6ZRgIIAEoDVIJdm9jYWJTaXplEiIKDW1heF9tb2RlbF9s"
        "ZW4YCSABKA1SC21heE1vZGVsTGVuEh0KCmJsb2NrX3NpemUYCiABKA1SCWJsb2NrU2l6ZRIhCgx0b3RhbF9ibG9j"
        "a3MYCyABKA1SC3RvdGFsQmxvY2tzEh8KC3VzZWRfYmxvY2tzGAwgASgNUgp1c2VkQmxvY2tzEhgKB3J1bm5pbmcY"
        "DSABKA1SB3J1bm5pbmcSGAoHd2FpdGluZxgOIAEoDVIHd2FpdGluZxIUCgVzdGVwcxgPIAEoBFIFc3RlcHMSIwoN"
        "cHJvbXB0X3Rva2VucxgQIAEoBFIMcHJvbXB0VG9rZW5zEiMKDWNhY2hlZF90b2tlbnMYESABKARSDGNhY2hlZFRv"
        "a2VucxIpChBnZW5lcmF0ZWRfdG9rZW5zGBIgASgEUg9nZW5lcmF0ZWRUb2tlbnMSIAoLcHJlZW1wdGlvbnMYEyAB"
        "KARSC3ByZWVtcHRpb25zEhkKCGh0dHBfdXJsGBQgASgJUgdodHRwVXJsEi4KCWxpZmVjeWNsZRgVIAEoCzIQLnJv"
        "dXNlLkxpZmVjeWNsZVIJbGlmZWN5Y2xlEi4KE3RvdGFsX3N0YXRlX3JlY29yZHMYFiABKA1SEXRvdGFsU3RhdGVS"
        "ZWNvcmRzEiwKEnVzZWRfc3RhdGVfcmVjb3JkcxgXIAEoDVIQdXNlZFN0YXRlUmVjb3JkcxInCg9zdGF0ZV9zbmFw"
        "c2hvdHMYGCABKA1SDnN0YXRlU25hcHNob3RzEiMKDWV4cGVydF9sYXllcnMYGSABKA1SDGV4cGVydExheWVycxIq"
        "ChFleHBlcnRzX3Blcl90b2tlbhgaIAEoDVIPZXhwZXJ0c1BlclRva2VuIiMKD1NodXRkb3duUmVxdWVzdBIQCgNu"
        "b3cYASABKAhSA25vdyIPCg1TaHV0ZG93blJlcGx5IqMCCglMaWZlY3ljbGUSFgoGcGF1c2VkGAEgASgIUgZwYXVz"
        "ZWQSKgoHd2VpZ2h0cxgCIAEoDjIQLnJvdXNlLlJlc2lkZW5jZVIHd2VpZ2h0cxIrCghrdl9jYWNoZRgDIAEoDjIQ"
        "LnJvdXNlLlJlc2lkZW5jZVIHa3ZDYWNoZRInCg9taXNzaW5nX3RlbnNvcnMYBCABKA1SDm1pc3NpbmdUZW5zb3Jz"
        "EiUKDndlaWdodF92ZXJzaW9uGAUgASgJUg13ZWlnaHRWZXJzaW9uEhgKB3VwZGF0ZXMYBiABKARSB3VwZGF0ZXMS"
        "GgoIdXBkYXRpbmcYByABKAhSCHVwZGF0aW5nEh8KC2hhc190cmFpbmVyGAggASgIUgpoYXNUcmFpbmVyIrEBCgpS"
        "YW5rTWVtb3J5EhIKBHJhbmsYASABKA1SBHJhbmsSHwoLZnJlZWRfYnl0ZXMYAiABKARSCmZyZWVkQnl0ZXMSJwoP"
        "cmVtYWluaW5nX2J5dGVzGAMgASgEUg5yZW1haW5pbmdCeXRlcxInCg9ncmFwaHNfY2FwdHVyZWQYBCABKA1SDmdy"
        "YXBoc0NhcHR1cmVkEhwKCWFkZHJlc3NlcxgFIAEoBlIJYWRkcmVzc2VzIjoKDFRlbnNvckRpZ2VzdBISCgRuYW1l"
        "GAEgASgJUgRuYW1lEhYKBmRpZ2VzdBgCIAEoCVIGZGlnZXN0IvsCCgxDb250cm9sUmVwbHkSLgoJbGlmZWN5Y2xl"
        "GAEgASgLMhAucm91c2UuTGlmZWN5Y2xlUglsaWZlY3ljbGUSGAoHYWJvcnRlZBgCIAEoDVIHYWJvcnRlZBInCgVy"
        "YW5rcxgDIAMoCzIRLnJvdXNlLlJhbmtNZW1vcnlSBXJhbmtzEh8KC2ZyZWVkX2J5dGVzGAQgASgEUgpmcmVlZEJ5"
        "dGVzEicKD3JlbWFpbmluZ19ieXRlcxgFIAEoBFIOcmVtYWluaW5nQnl0ZXMSGwoJdXBkYXRlX2lkGAYgASgEUgh1"
        "cGRhdGVJZBInCg90ZW5zb3JzX3dyaXR0ZW4YByABKA1SDnRlbnNvcnNXcml0dGVuEiEKDHRlbnNvcnNfa2VwdBgI"
        "IAEoDVILdGVuc29yc0tlcHQSLQoHdGVuc29ycxgJIAMoCzITLnJvdXNlLlRlbnNvckRpZ2VzdFIHdGVuc29ycxIW"
        "CgZkaWdlc3QYCiABKAlSBmRpZ2VzdCJoCgxQYXVzZVJlcXVlc3QSMQoEbW9kZRgBIAEoDjIQLnJvdXNlLlBhdXNl"
        "TW9kZToLUEFVU0VfQUJPUlRSBG1vZGUSJQoLY2xlYXJfY2FjaGUYAiABKAg6BHRydWVSCmNsZWFyQ2FjaGUiDwoN"
        "UmVzdW1lUmVxdWVzdCJ9CgxTbGVlcFJlcXVlc3QSFwoFbGV2ZWwYASABKAU6ATFSBWxldmVsEjEKBG1vZGUYAiAB"
        "KA4yEC5yb3VzZS5QYXVzZU1vZGU6C1BBVVNFX0FCT1JUUgRtb2RlEiEKDGtlZXBfd2VpZ2h0cxgDIAEoCFILa2Vl"
        "cFdlaWdodHMiIQoLV2FrZVJlcXVlc3QSEgoEdGFncxgBIAMoCVIEdGFncyIvCgxBYm9ydFJlcXVlc3QSHwoLcmVx"
        "dWVzdF9pZHMYASADKAxSCnJlcXVlc3RJZHMiTwoXUmVzZXRQcmVmaXhDYWNoZVJlcXVlc3QSNAoWcmVzZXRfcnVu"
        "bmluZ19yZXF1ZXN0cxgBIAEoCFIUcmVzZXRSdW5uaW5nUmVxdWVzdHMiDwoNRGlnZXN0UmVxdWVzdCJmCg1SZWxv"
        "YWRSZXF1ZXN0EhYKBmZvbGRlchgBIAEoCVIGZm9sZGVyEiUKDndlaWdodF92ZXJzaW9uGAIgASgJUg13ZWlnaHRW"
        "ZXJzaW9uEhYKBnN0aWNreRgDIAEoCFIGc3RpY2t5IlAKClRlbnNvckluZm8SEgoEbmFtZRgBIAEoCVIEbmFtZRIU"
        "CgVkdHlwZRgCIAEoCVIFZHR5cGUSGAoFc2hhcGUYAyADKANCAhABUgVzaGFwZSJdChJCZWdpblVwZGF0ZVJlcXVl"
        "c3QSKwoHdGVuc29ycxgBIAMoCzIRLnJvdXNlLlRlbnNvckluZm9SB3RlbnNvcnMSGgoIZGV0YWNoZWQYAiABKAhS"
        "CGRldGFjaGVkImMKBVBpZWNlEhIKBG5hbWUYASABKAlSBG5hbWUSFgoGb2Zmc2V0GAIgASgEUgZvZmZzZXQSEgoE"
        "c2l6ZRgDIAEoBFIEc2l6ZRIaCghwb3NpdGlvbhgEIAEoBFIIcG9zaXRpb24igAEKE1dyaXRlVGVuc29yc1JlcXVl"
        "c3QSGwoJdXBkYXRlX2lkGAEgASgEUgh1cGRhdGVJZBIkCgZwaWVjZXMYAiADKAsyDC5yb3VzZS5QaWVjZVIGcGll"
        "Y2VzEiYKD2N1ZGFfaXBjX2hhbmRsZRgDIAEoDFINY3VkYUlwY0hhbmRsZSKyAgoSSm9pblRyYWluZXJSZXF1ZXN0"
        "Eh8KC3Jhbmtfb2Zmc2V0GAEgASgNUgpyYW5rT2Zmc2V0Eh0KCndvcmxkX3NpemUYAiABKA1SCXdvcmxkU2l6ZRIl"
        "Cg5tYXN0ZXJfYWRkcmVzcxgDIAEoCVINbWFzdGVyQWRkcmVzcxIfCgttYXN0ZXJfcG9ydBgEIAEoDVIKbWFzdGVy"
        "UG9ydBIkCg5uY2NsX3VuaXF1ZV9pZBgFIAEoDFIMbmNjbFVuaXF1ZUlkEjIKB3BhY2tpbmcYBiABKA4yDi5yb3Vz"
        "ZS5QYWNraW5nOghVTlBBQ0tFRFIHcGFja2luZxI6ChNwYWNrZWRfYnVmZmVyX2J5dGVzGAcgASgEOgoxMDczNzQx"
        "ODI0UhFwYWNrZWRCdWZmZXJCeXRlcyIVChNMZWF2ZVRyYWluZXJSZXF1ZXN0ItMBChVSZWNlaXZlVGVuc29yc1Jl"
        "cXVlc3QSGwoJdXBkYXRlX2lkGAEgASgEUgh1cGRhdGVJZBIrCgd0ZW5zb3JzGAIgAygLMhEucm91c2UuVGVuc29y"
        "SW5mb1IHdGVuc29ycxIWCgZzb3VyY2UYAyABKA1SBnNvdXJjZRIoCgdwYWNraW5nGAQgASgOMg4ucm91c2UuUGFj"
        "a2luZ1IHcGFja2luZxIuChNwYWNrZWRfYnVmZmVyX2J5dGVzGAUgASgEUhFwYWNrZWRCdWZmZXJCeXRlcyJZChNG"
        "aW5pc2hVcGRhdGVSZXF1ZXN0EhsKCXVwZGF0ZV9pZBgBIAEoBFIIdXBkYXRlSWQSJQoOd2VpZ2h0X3ZlcnNpb24Y"
        "AiABKAlSDXdlaWdodFZlcnNpb24iOwoSTmFtZVdlaWdodHNSZXF1ZXN0EiUKDndlaWdodF92ZXJzaW9uGAEgASgJ"
        "Ug13ZWlnaHRWZXJzaW9uIhcKFURpc2NhcmRXZWlnaHRzUmVxdWVzdCq3AgoEQ29kZRIGCgJPSxAAEg0KCUNBTkNF"
        "TExFRBABEgsKB1VOS05PV04QAhIUChBJTlZBTElEX0FSR1VNRU5UEAMSFQoRREVBRExJTkVfRVhDRUVERUQQBBIN"
        "CglOT1RfRk9VTkQQBRISCg5BTFJFQURZX0VYSVNUUxAGEhUKEVBFUk1JU1NJT05fREVOSUVEEAcSFgoSUkVTT1VS"
        "Q0VfRVhIQVVTVEVEEAgSFwoTRkFJTEVEX1BSRUNPTkRJVElPThAJEgsKB0FCT1JURUQQChIQCgxPVVRfT0ZfUkFO"
        "R0UQCxIRCg1VTklNUExFTUVOVEVEEAwSDAoISU5URVJOQUwQDRIPCgtVTkFWQUlMQUJMRRAOEg0KCURBVEFfTE9T"
        "UxAPEhMKD1VOQVVUSEVOVElDQVRFRBAQKkwKDExvZ3Byb2JzTW9kZRIHCgNSQVcQARINCglQUk9DRVNTRUQQAhIO"
        "CgpSQVdfTE9HSVRTEAMSFAoQUFJPQ0VTU0VEX0xPR0lUUxAEKj8KDEZpbmlzaFJlYXNvbhIICgRTVE9QEAESCgoG"
        "TEVOR1RIEAISDgoKVE9PTF9DQUxMUxADEgkKBUFCT1JUEAQqMAoFU3RhdGUSDAoIU1RBUlRJTkcQARILCgdTRVJW"
        "SU5HEAISDAoIU1RPUFBJTkcQAyo0CglSZXNpZGVuY2USCQoFQVdBS0UQARINCglPRkZMT0FERUQQAhINCglESVND"
        "QVJERUQQAyo8CglQYXVzZU1vZGUSDwoLUEFVU0VfQUJPUlQQARIOCgpQQVVTRV9XQUlUEAISDgoKUEFVU0VfS0VF"
        "UBADKkkKB1BhY2tpbmcSDAoIVU5QQUNLRUQQARIQCgxQQUNLRURfUExBSU4QAhISCg5QQUNLRURfQUxJR05FRBAD"
        "EgoKBlBBQ0tFRBAEMuMCCglJbmZlcmVuY2USOgoIR2VuZXJhdGUSFi5yb3VzZS5HZW5lcmF0ZVJlcXVlc3QaFC5y"
        "b3VzZS5HZW5lcmF0ZVJlcGx5MAESMgoEQ2hhdBISLnJvdXNlLkNoYXRSZXF1ZXN0GhQucm91c2UuR2VuZXJhdGVS"
        "ZXBseTABEjgKCFRva2VuaXplEhYucm91c2UuVG9rZW5pemVSZXF1ZXN0GhQucm91c2UuVG9rZW5pemVSZXBseRI+"
        "CgpEZXRva2VuaXplEhgucm91c2UuRGV0b2tlbml6ZVJlcXVlc3QaFi5yb3VzZS5EZXRva2VuaXplUmVwbHkSMgoG"
        "U3RhdHVzEhQucm91c2UuU3RhdHVzUmVxdWVzdBoSLnJvdXNlLlN0YXR1c1JlcGx5EjgKCFNodXRkb3duEhYucm91"
        "c2UuU2h1dGRvd25SZXF1ZXN0GhQucm91c2UuU2h1dGRvd25SZXBseTLHBwoHQ29udHJvbBIxCgVQYXVzZRITLnJv"
        "dXNlLlBhdXNlUmVxdWVzdBoTLnJvdXNlLkNvbnRyb2xSZXBseRIzCgZSZXN1bWUSFC5yb3VzZS5SZXN1bWVSZXF1"
        "ZXN0GhMucm91c2UuQ29udHJvbFJlcGx5EjEKBVNsZWVwEhMucm91c2UuU2xlZXBSZXF1ZXN0GhMucm91c2UuQ29u"
        "dHJvbFJlcGx5Ei8KBFdha2USEi5yb3VzZS5XYWtlUmVxdWVzdBoTLnJvdXNlLkNvbnRyb2xSZXBseRIxCgVBYm9y"
        "dBITLnJvdXNlLkFib3J0UmVxdWVzdBoTLnJvdXNlLkNvbnRyb2xSZXBseRJHChBSZXNldFByZWZpeENhY2hlEh4u"
        "cm91c2UuUmVzZXRQcmVmaXhDYWNoZVJlcXVlc3QaEy5yb3VzZS5Db250cm9sUmVwbHkSMwoGRGlnZXN0EhQucm91"
        "c2UuRGlnZXN0UmVxdWVzdBoTLnJvdXNlLkNvbnRyb2xSZXBseRIzCgZSZWxvYWQSFC5yb3VzZS5SZWxvYWRSZXF1"
        "ZXN0GhMucm91c2UuQ29udHJvbFJlcGx5Ej8KC0JlZ2luVXBkYXRlEhkucm91c2UuQmVnaW5VcGRhdGVSZXF1ZXN0"
        "GhMucm91c2UuQ29udHJvbFJlcGx5MAESPwoMV3JpdGVUZW5zb3JzEhoucm91c2UuV3JpdGVUZW5zb3JzUmVxdWVz"
        "dBoTLnJvdXNlLkNvbnRyb2xSZXBseRJDCg5SZWNlaXZlVGVuc29ycxIcLnJvdXNlLlJlY2VpdmVUZW5zb3JzUmVx"
        "dWVzdBoTLnJvdXNlLkNvbnRyb2xSZXBseRI/CgxGaW5pc2hVcGRhdGUSGi5yb3VzZS5GaW5pc2hVcGRhdGVSZXF1"
        "ZXN0GhMucm91c2UuQ29udHJvbFJlcGx5Ej0KC0pvaW5UcmFpbmVyEhkucm91c2UuSm9pblRyYWluZXJSZXF1ZXN0"
        "GhMucm91c2UuQ29udHJvbFJlcGx5Ej8KDExlYXZlVHJhaW5lchIaLnJvdXNlLkxlYXZlVHJhaW5lclJlcXVlc3Qa"
        "Ey5yb3VzZS5Db250cm9sUmVwbHkSPQoLTmFtZVdlaWdodHMSGS5yb3VzZS5OYW1lV2VpZ2h0c1JlcXVlc3QaEy5y"
        "b3VzZS5Db250cm9sUmVwbHkSQwoORGlzY2FyZFdlaWdodHMSHC5yb3VzZS5EaXNjYXJkV2VpZ2h0c1JlcXVlc3Qa"
        "Ey5yb3VzZS5Db250cm9sUmVwbHk="
    )
)

if not TYPE_CHECKING:
    from google.protobuf.internal import builder

    builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
    builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
else:
    from collections.abc import Iterable, Mapping

    from google.protobuf.internal import containers
    from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
    from google.protobuf.message import Message

    Code: EnumTypeWrapper
    OK: int
    CANCELLED: int
    UNKNOWN: int
    INVALID_ARGUMENT: int
    DEADLINE_EXCEEDED: int
    NOT_FOUND: int
    ALREADY_EXISTS: int
    PERMISSION_DENIED: int
    RESOURCE_EXHAUSTED: int
    FAILED_PRECONDITION: int
    ABORTED: int
    OUT_OF_RANGE: int
    UNIMPLEMENTED: int
    INTERNAL: int
    UNAVAILABLE: int
    DATA_LOSS: int
    UNAUTHENTICATED: int

    LogprobsMode: EnumTypeWrapper
    RAW: int
    PROCESSED: int
    RAW_LOGITS: int
    PROCESSED_LOGITS: int

    FinishReason: EnumTypeWrapper
    STOP: int
    LENGTH: int
    TOOL_CALLS: int
    ABORT: int

    State: EnumTypeWrapper
    STARTING: int
    SERVING: int
    STOPPING: int

    Residence: EnumTypeWrapper
    AWAKE: int
    OFFLOADED: int
    DISCARDED: int

    PauseMode: EnumTypeWrapper
    PAUSE_ABORT: int
    PAUSE_WAIT: int
    PAUSE_KEEP: int

    Packing: EnumTypeWrapper
    UNPACKED: int
    PACKED_PLAIN: int
    PACKED_ALIGNED: int
    PACKED: int

    class CallHeader(Message):
        call_id: int
        method: str
        timeout_ms: int
        cancel: bool

        def __init__(
            self,
            *,
            call_id: int | None = None,
            method: str | None = None,
            timeout_ms: int | None = None,
            cancel: bool | None = None,
        ) -> None: ...

    class ReplyHeader(Message):
        call_id: int
        code: int
        message: str

        def __init__(
            self,
            *,
            call_id: int | None = None,
            code: int | str | None = None,
            message: str | None = None,
        ) -> None: ...

    class LogitBias(Message):
        token_id: int
        bias: float

        def __init__(
            self,
            *,
            token_id: int | None = None,
            bias: float | None = None,
        ) -> None: ...

    class SamplingParams(Message):
        temperature: float
        top_k: int
        top_p: float
        min_p: float
        presence_penalty: float
        frequency_penalty: float
        repetition_penalty: float
        seed: int
        logit_bias: containers.RepeatedCompositeFieldContainer[LogitBias]
        allowed_token_ids: containers.RepeatedScalarFieldContainer[int]
        min_tokens: int
        max_tokens: int
        stop_token_ids: containers.RepeatedScalarFieldContainer[int]
        stop: containers.RepeatedScalarFieldContainer[bytes]
        ignore_eos: bool
        n: int
        logprobs: int
        prompt_logprobs: int
        logprobs_mode: int
        include_stop_str_in_output: bool
        skip_special_tokens: bool
        bad_words: containers.RepeatedScalarFieldContainer[bytes]
        return_routed_experts: bool
        routed_experts_prompt_start: int

        def __init__(
            self,
            *,
            temperature: float | None = None,
            top_k: int | None = None,
            top_p: float | None = None,
            min_p: float | None = None,
            presence_penalty: float | None = None,
            frequency_penalty: float | None = None,
            repetition_penalty: float | None = None,
            seed: int | None = None,
            logit_bias: Iterable[LogitBias | Mapping[str, object]] | None = None,
            allowed_token_ids: Iterable[int] | None = None,
            min_tokens: int | None = None,
            max_tokens: int | None = None,
            stop_token_ids: Iterable[int] | None = None,
            stop: Iterable[bytes] | None = None,
            ignore_eos: bool | None = None,
            n: int | None = None,
            logprobs: int | None = None,
            prompt_logprobs: int | None = None,
            logprobs_mode: int | str | None = None,
            include_stop_str_in_output: bool | None = None,
            skip_special_tokens: bool | None = None,
            bad_words: Iterable[bytes] | None = None,
            return_routed_experts: bool | None = None,
            routed_experts_prompt_start: int | None = None,
        ) -> None: ...

    class GenerateRequest(Message):
        prompt: bytes
        prompt_token_ids: containers.RepeatedScalarFieldContainer[int]
        sampling: SamplingParams
        add_special_tokens: bool
        cache_salt: bytes
        priority: int
        truncate_prompt_tokens: int

        def __init__(
            self,
            *,
            prompt: bytes | None = None,
            prompt_token_ids: Iterable[int] | None = None,
            sampling: SamplingParams | Mapping[str, object] | None = None,
            add_special_tokens: bool | None = None,
            cache_salt: bytes | None = None,
            priority: int | None = None,
            truncate_prompt_tokens: int | None = None,
        ) -> None: ...

    class ToolCall(Message):
        id: str
        name: bytes
        arguments: bytes

        def __init__(
            self,
            *,
            id: str | None = None,
            name: bytes | None = None,
            arguments: bytes | None = None,
        ) -> None: ...

    class ChatMessage(Message):
        role: str
        content: bytes
        reasoning: bytes
        tool_calls: containers.RepeatedCompositeFieldContainer[ToolCall]
        tool_call_id: str
        name: bytes

        def __init__(
            self,
            *,
            role: str | None = None,
            content: bytes | None = None,
            reasoning: bytes | None = None,
            tool_calls: Iterable[ToolCall | Mapping[str, object]] | None = None,
            tool_call_id: str | None = None,
            name: bytes | None = None,
        ) -> None: ...

    class ChatRequest(Message):
        messages: containers.RepeatedCompositeFieldContainer[ChatMessage]
        tools: containers.RepeatedScalarFieldContainer[bytes]
        sampling: SamplingParams
        add_special_tokens: bool
        cache_salt: bytes
        priority: int
        truncate_prompt_tokens: int
        chat_template_kwargs: bytes
        add_generation_prompt: bool
        continue_final_message: bool
        parse_tool_calls: bool
        split_reasoning: bool

        def __init__(
            self,
            *,
            messages: Iterable[ChatMessage | Mapping[str, object]] | None = None,
            tools: Iterable[bytes] | None = None,
            sampling: SamplingParams | Mapping[str, object] | None = None,
            add_special_tokens: bool | None = None,
            cache_salt: bytes | None = None,
            priority: int | None = None,
            truncate_prompt_tokens: int | None = None,
            chat_template_kwargs: bytes | None = None,
            add_generation_prompt: bool | None = None,
            continue_final_message: bool | None = None,
            parse_tool_calls: bool | None = None,
            split_reasoning: bool | None = None,
        ) -> None: ...

    class TokenLogprobs(Message):
        token_id: int
        logprob: float
        rank: int
        top_token_ids: containers.RepeatedScalarFieldContainer[int]
        top_logprobs: containers.RepeatedScalarFieldContainer[float]

        def __init__(
            self,
            *,
            token_id: int | None = None,
            logprob: float | None = None,
            rank: int | None = None,
            top_token_ids: Iterable[int] | None = None,
            top_logprobs: Iterable[float] | None = None,
        ) -> None: ...

    class SampleDelta(Message):
        index: int
        token_ids: containers.RepeatedScalarFieldContainer[int]
        text: bytes
        logprobs: containers.RepeatedCompositeFieldContainer[TokenLogprobs]
        finish_reason: int
        stop_token_id: int
        stop_string: bytes
        reasoning: bytes
        tool_calls: containers.RepeatedCompositeFieldContainer[ToolCall]
        routed_experts: bytes

        def __init__(
            self,
            *,
            index: int | None = None,
            token_ids: Iterable[int] | None = None,
            text: bytes | None = None,
            logprobs: Iterable[TokenLogprobs | Mapping[str, object]] | None = None,
            finish_reason: int | str | None = None,
            stop_token_id: int | None = None,
            stop_string: bytes | None = None,
            reasoning: bytes | None = None,
            tool_calls: Iterable[ToolCall | Mapping[str, object]] | None = None,
            routed_experts: bytes | None = None,
        ) -> None: ...

    class Usage(Message):
        prompt_tokens: int
        cached_tokens: int
        completion_tokens: int

        def __init__(
            self,
            *,
            prompt_tokens: int | None = None,
            cached_tokens: int | None = None,
            completion_tokens: int | None = None,
        ) -> None: ...

    class GenerateReply(Message):
        prompt_token_ids: containers.RepeatedScalarFieldContainer[int]
        prompt_logprobs: containers.RepeatedCompositeFieldContainer[TokenLogprobs]
        samples: containers.RepeatedCompositeFieldContainer[SampleDelta]
        usage: Usage
        weight_version: str

        def __init__(
            self,
            *,
            prompt_token_ids: Iterable[int] | None = None,
            prompt_logprobs: Iterable[TokenLogprobs | Mapping[str, object]] | None = None,
            samples: Iterable[SampleDelta | Mapping[str, object]] | None = None,
            usage: Usage | Mapping[str, object] | None = None,
            weight_version: str | None = None,
        ) -> None: ...

    class TokenizeRequest(Message):
        text: bytes
        add_special_tokens: bool

        def __init__(
            self,
            *,
            text: bytes | None = None,
            add_special_tokens: bool | None = None,
        ) -> None: ...

    class TokenizeReply(Message):
        token_ids: containers.RepeatedScalarFieldContainer[int]

        def __init__(
            self,
            *,
            token_ids: Iterable[int] | None = None,
        ) -> None: ...

    class DetokenizeRequest(Message):
        token_ids: containers.RepeatedScalarFieldContainer[int]
        skip_special_tokens: bool

        def __init__(
            self,
            *,
            token_ids: Iterable[int] | None = None,
            skip_special_tokens: bool | None = None,
        ) -> None: ...

    class DetokenizeReply(Message):
        text: bytes

        def __init__(
            self,
            *,
            text: bytes | None = None,
        ) -> None: ...

    class StatusRequest(Message):
        def __init__(self) -> None: ...

    class Rank(Message):
        rank: int
        host: str
        pid: int
        device: str
        description: str
        weight_bytes: int
        cache_bytes: int

        def __init__(
            self,
            *,
            rank: int | None = None,
            host: str | None = None,
            pid: int | None = None,
            device: str | None = None,
            description: str | None = None,
            weight_bytes: int | None = None,
            cache_bytes: int | None = None,
        ) -> None: ...

    class StatusReply(Message):
        state: int
        version: str
        model: str
        pid: int
        worker_endpoint: str
        ranks: containers.RepeatedCompositeFieldContainer[Rank]
        dtype: str
        vocab_size: int
        max_model_len: int
        block_size: int
        total_blocks: int
        used_blocks: int
        running: int
        waiting: int
        steps: int
        prompt_tokens: int
        cached_tokens: int
        generated_tokens: int
        preemptions: int
        http_url: str
        lifecycle: Lifecycle
        total_state_records: int
        used_state_records: int
        state_snapshots: int
        expert_layers: int
        experts_per_token: int

        def __init__(
            self,
            *,
            state: int | str | None = None,
            version: str | None = None,
            model: str | None = None,
            pid: int | None = None,
            worker_endpoint: str | None = None,
            ranks: Iterable[Rank | Mapping[str, object]] | None = None,
            dtype: str | None = None,
            vocab_size: int | None = None,
            max_model_len: int | None = None,
            block_size: int | None = None,
            total_blocks: int | None = None,
            used_blocks: int | None = None,
            running: int | None = None,
            waiting: int | None = None,
            steps: int | None = None,
            prompt_tokens: int | None = None,
            cached_tokens: int | None = None,
            generated_tokens: int | None = None,
            preemptions: int | None = None,
            http_url: str | None = None,
            lifecycle: Lifecycle | Mapping[str, object] | None = None,
            total_state_records: int | None = None,
            used_state_records: int | None = None,
            state_snapshots: int | None = None,
            expert_layers: int | None = None,
            experts_per_token: int | None = None,
        ) -> None: ...

    class ShutdownRequest(Message):
        now: bool

        def __init__(
            self,
            *,
            now: bool | None = None,
        ) -> None: ...

    class ShutdownReply(Message):
        def __init__(self) -> None: ...

    class Lifecycle(Message):
        paused: bool
        weights: int
        kv_cache: int
        missing_tensors: int
        weight_version: str
        updates: int
        updating: bool
        has_trainer: bool

        def __init__(
            self,
            *,
            paused: bool | None = None,
            weights: int | str | None = None,
            kv_cache: int | str | None = None,
            missing_tensors: int | None = None,
            weight_version: str | None = None,
            updates: int | None = None,
            updating: bool | None = None,
            has_trainer: bool | None = None,
        ) -> None: ...

    class RankMemory(Message):
        rank: int
        freed_bytes: int
        remaining_bytes: int
        graphs_captured: int
        addresses: int

        def __init__(
            self,
            *,
            rank: int | None = None,
            freed_bytes: int | None = None,
            remaining_bytes: int | None = None,
            graphs_captured: int | None = None,
            addresses: int | None = None,
        ) -> None: ...

    class TensorDigest(Message):
        name: str
        digest: str

        def __init__(
            self,
            *,
            name: str | None = None,
            digest: str | None = None,
        ) -> None: ...

    class ControlReply(Message):
        lifecycle: Lifecycle
        aborted: int
        ranks: containers.RepeatedCompositeFieldContainer[RankMemory]
        freed_bytes: int
        remaining_bytes: int
        update_id: int
        tensors_written: int
        tensors_kept: int
        tensors: containers.RepeatedCompositeFieldContainer[TensorDigest]
        digest: str

        def __init__(
            self,
            *,
            lifecycle: Lifecycle | Mapping[str, object] | None = None,
            aborted: int | None = None,
            ranks: Iterable[RankMemory | Mapping[str, object]] | None = None,
            freed_bytes: int | None = None,
            remaining_bytes: int | None = None,
            update_id: int | None = None,
            tensors_written: int | None = None,
            tensors_kept: int | None = None,
            tensors: Iterable[TensorDigest | Mapping[str, object]] | None = None,
            digest: str | None = None,
        ) -> None: ...

    class PauseRequest(Message):
        mode: int
        clear_cache: bool

        def __init__(
            self,
            *,
            mode: int | str | None = None,
            clear_cache: bool | None = None,
        ) -> None: ...

    class ResumeRequest(Message):
        def __init__(self) -> None: ...

    class SleepRequest(Message):
        level: int
        mode: int
        keep_weights: bool

        def __init__(
            self,
            *,
            level: int | None = None,
            mode: int | str | None = None,
            keep_weights: bool | None = None,
        ) -> None: ...

    class WakeRequest(Message):
        tags: containers.RepeatedScalarFieldContainer[str]

        def __init__(
            self,
            *,
            tags: Iterable[str] | None = None,
        ) -> None: ...

    class AbortRequest(Message):
        request_ids: containers.RepeatedScalarFieldContainer[bytes]

        def __init__(
            self,
            *,
            request_ids: Iterable[bytes] | None = None,
        ) -> None: ...

    class ResetPrefixCacheRequest(Message):
        reset_running_requests: bool

        def __init__(
            self,
            *,
            reset_running_requests: bool | None = None,
        ) -> None: ...

    class DigestRequest(Message):
        def __init__(self) -> None: ...

    class ReloadRequest(Message):
        folder: str
        weight_version: str
        sticky: bool

        def __init__(
            self,
            *,
            folder: str | None = None,
            weight_version: str | None = None,
            sticky: bool | None = None,
        ) -> None: ...

    class TensorInfo(Message):
        name: str
        dtype: str
        shape: containers.RepeatedScalarFieldContainer[int]

        def __init__(
            self,
            *,
            name: str | None = None,
            dtype: str | None = None,
            shape: Iterable[int] | None = None,
        ) -> None: ...

    class BeginUpdateRequest(Message):
        tensors: containers.RepeatedCompositeFieldContainer[TensorInfo]
        detached: bool

        def __init__(
            self,
            *,
            tensors: Iterable[TensorInfo | Mapping[str, object]] | None = None,
            detached: bool | None = None,
        ) -> None: ...

    class Piece(Message):
        name: str
        offset: int
        size: int
        position: int

        def __init__(
            self,
            *,
            name: str | None = None,
            offset: int | None = None,
            size: int | None = None,
            position: int | None = None,
        ) -> None: ...

    class WriteTensorsRequest(Message):
        update_id: int
        pieces: containers.RepeatedCompositeFieldContainer[Piece]
        cuda_ipc_handle: bytes

        def __init__(
            self,
            *,
            update_id: int | None = None,
            pieces: Iterable[Piece | Mapping[str, object]] | None = None,
            cuda_ipc_handle: bytes | None = None,
        ) -> None: ...

    class JoinTrainerRequest(Message):
        rank_offset: int
        world_size: int
        master_address: str
        master_port: int
        nccl_unique_id: bytes
        packing: int
        packed_buffer_bytes: int

        def __init__(
            self,
            *,
            rank_offset: int | None = None,
            world_size: int | None = None,
            master_address: str | None = None,
            master_port: int | None = None,
            nccl_unique_id: bytes | None = None,
            packing: int | str | None = None,
            packed_buffer_bytes: int | None = None,
        ) -> None: ...

    class LeaveTrainerRequest(Message):
        def __init__(self) -> None: ...

    class ReceiveTensorsRequest(Message):
        update_id: int
        tensors: containers.RepeatedCompositeFieldContainer[TensorInfo]
        source: int
        packing: int
        packed_buffer_bytes: int

        def __init__(
            self,
            *,
            update_id: int | None = None,
            tensors: Iterable[TensorInfo | Mapping[str, object]] | None = None,
            source: int | None = None,
            packing: int | str | None = None,
            packed_buffer_bytes: int | None = None,
        ) -> None: ...

    class FinishUpdateRequest(Message):
        update_id: int
        weight_version: str

        def __init__(
            self,
            *,
            update_id: int | None = None,
            weight_version: str | None = None,
        ) -> None: ...

    class NameWeightsRequest(Message):
        weight_version: str

        def __init__(
            self,
            *,
            weight_version: str | None = None,
        ) -> None: ...

    class DiscardWeightsRequest(Message):
        def __init__(self) -> None: ...
